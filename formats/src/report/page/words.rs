//! Numbers for people, and text from the data made safe to show.

use std::ops::Range;
use std::time::SystemTime;

use chrono::DateTime;
use engine::model::visible;
use maud::{Markup, html};

const NAME_CHARACTERS: usize = 120;
const TEXT_CHARACTERS: usize = 240;
const SIGNIFICANT_DIGITS: i32 = 4;

fn escaped(text: &str) -> Vec<char> {
    visible::escaped(text).chars().collect()
}

/// A long one loses its middle, since names often differ only at the end.
pub(super) fn plain_name(name: &str) -> String {
    let mut shown = escaped(name);
    if shown.len() > NAME_CHARACTERS {
        shown.splice(NAME_CHARACTERS / 2..shown.len() - NAME_CHARACTERS / 2, ['…']);
    }
    shown.into_iter().collect()
}

/// Isolated, so that a name in a right-to-left script does not reorder the words around it.
pub(super) fn name(name: &str) -> Markup {
    html! { bdi.name { (plain_name(name)) } }
}

pub(super) fn text(text: &str) -> Markup {
    let mut shown = escaped(text);
    if shown.len() > TEXT_CHARACTERS {
        shown.splice(TEXT_CHARACTERS.., ['…']);
    }
    html! { bdi { (String::from_iter(shown)) } }
}

/// A name as one word of a POSIX shell, or `stand_in` if the page cannot show it as it is. `guard`
/// goes before one that would be taken for an option.
pub(super) fn argument(name: &str, stand_in: &str, guard: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-/".contains(letter);
    let guard = if name.starts_with('-') { guard } else { "" };
    if plain_name(name) != name || name.contains(char::REPLACEMENT_CHARACTER) {
        stand_in.into()
    } else if name.chars().all(is_plain) {
        format!("{guard}{name}")
    } else {
        format!("'{guard}{}'", name.replace('\'', r"'\''"))
    }
}

/// As in `1,024`.
pub(super) fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// As in `1,024 steps` and `1 step`.
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub(super) fn number(value: f64) -> String {
    number_with(value, SIGNIFICANT_DIGITS)
}

/// With as many digits as it takes to tell values `step` apart.
pub(super) fn number_in_steps(value: f64, step: f64) -> String {
    let digits = value.abs().log10().floor() - step.log10().floor() + 1.0;
    number_with(value, (digits as i32).clamp(1, 16))
}

/// Whole parts are not rounded, unless they need an exponent.
fn number_with(value: f64, digits: i32) -> String {
    let (sign, size) = (if value < 0.0 { "-" } else { "" }, value.abs());
    let trimmed = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    if size == 0.0 {
        return "0".into();
    }
    if !(1e-4..1e12).contains(&size) {
        let text = format!("{value:.*e}", digits as usize - 1);
        let short = text.split_once('e').map(|(start, end)| format!("{}e{end}", trimmed(start)));
        return short.unwrap_or(text);
    }
    let decimals = (digits - 1 - size.log10().floor() as i32).max(0) as usize;
    let text = trimmed(&format!("{size:.decimals$}"));
    let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
    format!("{sign}{}{fraction}", whole.parse().map_or(whole.into(), grouped))
}

pub(super) fn bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(4);
    let size = bytes as f64 / 1024f64.powi(power as i32);
    format!("{}\u{a0}{}", number_with(size, 3), ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// Never 0% of something, nor 100% of less than all.
pub(super) fn percent(part: u64, all: u64) -> String {
    match 100.0 * part as f64 / all.max(1) as f64 {
        share if part > 0 && share < 0.1 => "<0.1%".into(),
        share if part < all && share > 99.9 => ">99.9%".into(),
        share => format!("{}%", number((share * 10.0).round() / 10.0)),
    }
}

/// As in `3, 27–110`, for ranges that exclude their ends.
pub(super) fn ranges(ranges: &[Range<usize>], total: usize) -> String {
    let word = |range: &Range<usize>| match range.len() {
        0 | 1 => range.start.to_string(),
        _ => format!("{}–{}", range.start, range.end - 1),
    };
    let text = ranges.iter().map(word).collect::<Vec<_>>().join(", ");
    let listed: usize = ranges.iter().map(ExactSizeIterator::len).sum();
    if listed < total { text + ", …" } else { text }
}

/// As in `2024-02-29 13:05:09`, in UTC.
pub(super) fn time(time: SystemTime) -> String {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    DateTime::from_timestamp_secs(seconds as i64).unwrap_or_default().naive_utc().to_string()
}
