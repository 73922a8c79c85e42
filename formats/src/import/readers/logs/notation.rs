//! Numbers as spreadsheets save them, and what the commas and points in a log's numbers mean.

use engine::model::{Result, error};

use super::profile::Profile;
use super::survey::LogSurvey;

/// What separates thousands, and is never a decimal mark. A plain space may separate two numbers.
const SPACERS: [char; 5] = ['\'', '’', '\u{a0}', '\u{2009}', '\u{202f}'];

/// What one number shows of how its file writes them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Marking {
    /// `0.5`
    Point,
    /// `0,5`
    Comma,
    /// `1.234`
    PointOrGroups,
    /// `1,234`
    CommaOrGroups,
    /// `1,234.5`
    GroupsByCommas,
    /// `1.234,5`
    GroupsByPoints,
}

use Marking::*;

/// How a file's numbers are read.
#[derive(Clone, Copy, Default)]
pub(super) struct Notation {
    pub allows_decimal_comma: bool,
    /// What separates thousands, once a scan has shown that.
    pub thousands: Option<char>,
}

/// Whether it is digits in groups of three, as in `12,345`.
fn is_grouped(digits: &str, mark: char) -> bool {
    let are_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let mut groups = digits.split(mark);
    let is_start = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
    groups.next().is_some_and(|first| is_start(first) && are_digits(first))
        && groups.all(|group| group.len() == 3 && are_digits(group))
}

/// That of a number that Rust can parse.
pub(super) fn plain_marking(number: &str) -> Option<Marking> {
    let has_three_places = number.bytes().nth_back(3) == Some(b'.');
    match has_three_places && is_grouped(number.trim_start_matches(['-', '+']), '.') {
        true => Some(PointOrGroups),
        false => number.contains('.').then_some(Point),
    }
}

impl Notation {
    /// What may be a number with commas, groups or a typographic minus, as Rust would spell it.
    pub fn respell(self, text: &str) -> Option<(String, Option<Marking>)> {
        let unsigned = text.strip_prefix(['-', '−']);
        let sign = if unsigned.is_some() { "-" } else { "" };
        let unsigned = unsigned.or(text.strip_prefix('+')).unwrap_or(text);
        let is_mark = |letter: char| matches!(letter, ',' | '.') || SPACERS.contains(&letter);
        let end = unsigned.find(|letter: char| !letter.is_ascii_digit() && !is_mark(letter));
        let (digits, exponent) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        if digits.is_empty() || !(exponent.is_empty() || exponent.starts_with(['e', 'E'])) {
            return None;
        }
        let (decimal, marking) = match digits.contains(is_mark) {
            true => self.decimal_mark(digits, exponent.is_empty())?,
            false => (None, None),
        };
        if decimal == Some(',') && !self.allows_decimal_comma {
            return None;
        }
        let spell = |letter| match Some(letter) == decimal {
            true => Some('.'),
            false => letter.is_ascii_digit().then_some(letter),
        };
        let digits: String = digits.chars().filter_map(spell).collect();
        Some((format!("{sign}{digits}{exponent}"), marking))
    }

    /// `None` if its marks make no number of `digits`.
    fn decimal_mark(
        self,
        digits: &str,
        may_be_whole: bool,
    ) -> Option<(Option<char>, Option<Marking>)> {
        let mut marks = digits.char_indices().filter(|mark| !mark.1.is_ascii_digit());
        let ((first_at, first), last) = (marks.next()?, marks.next_back());
        let is_whole = may_be_whole && is_grouped(digits, first);
        let (decimal, marking) = match (first, last) {
            (_, Some((at, last))) if last != first && is_grouped(&digits[..at], first) => {
                match (first, last) {
                    (',', '.') => (Some(last), GroupsByCommas),
                    ('.', ',') => (Some(last), GroupsByPoints),
                    (_, '.') => (Some(last), Point),
                    (_, ',') => (Some(last), Comma),
                    _ => return None,
                }
            }
            _ if SPACERS.contains(&first) => return is_whole.then_some((None, None)),
            (',', _) if is_whole && self.thousands == Some(',') => (None, GroupsByCommas),
            ('.', _) if is_whole && self.thousands == Some('.') => (None, GroupsByPoints),
            // By themselves, `255,255,255` may be a colour and `10.100.100.100` an address.
            (',', Some(_)) if is_whole && first_at < 3 => (None, GroupsByCommas),
            (_, Some(_)) => return None,
            (',', None) if is_whole => (self.allows_decimal_comma.then_some(','), CommaOrGroups),
            (',', None) => (Some(','), Comma),
            (_, None) => (Some('.'), if is_whole { PointOrGroups } else { Point }),
        };
        Some((decimal, Some(marking)))
    }
}

/// A clause that names the first number in these columns with one of these markings.
fn find<'a>(
    mut columns: impl Iterator<Item = (&'a str, &'a Profile)>,
    markings: &[Marking],
) -> Option<String> {
    columns.find_map(|(key, profile)| Some(format!("{} in {key:?}", profile.marked(markings)?)))
}

/// What separates thousands, if some number shows it and none speaks against it, and a note.
pub(super) fn thousands(survey: &LogSurvey, allows_decimal_comma: bool) -> Option<(char, String)> {
    let all = || survey.columns.iter().map(|(key, profile)| (key.as_str(), profile));
    let among_numbers =
        |markings: &[Marking]| find(all().filter(|column| !column.1.is_text()), markings);
    let beside_points = || {
        let comma = among_numbers(&[CommaOrGroups]).filter(|_| !allows_decimal_comma);
        comma.and(among_numbers(&[Point]))
    };
    let commas = find(all(), &[GroupsByCommas]).or_else(beside_points);
    let commas = commas.filter(|_| among_numbers(&[Comma, GroupsByPoints]).is_none());
    let points = find(all(), &[GroupsByPoints]);
    let points = points.filter(|_| among_numbers(&[Point, GroupsByCommas]).is_none());
    let (mark, name, proof) = match (commas, points) {
        (Some(proof), None) => (',', "commas", proof),
        (None, Some(proof)) => ('.', "points", proof),
        _ => return None,
    };
    Some((mark, format!("{name} in numbers are read as separating thousands, since {proof}")))
}

/// Refuses numbers that may mean something else. Returns a note if they have decimal commas.
pub(super) fn check(columns: &[(&str, &Profile)]) -> Result<Option<&'static str>> {
    let find = |markings: &[Marking]| find(columns.iter().copied(), markings);
    let Some(comma) = find(&[Comma, CommaOrGroups, GroupsByPoints]) else { return Ok(None) };
    let unclear = match find(&[Point, PointOrGroups, GroupsByCommas]) {
        Some(point) => error!(InvalidInput, "{comma}, but {point}"),
        None if find(&[Comma, GroupsByPoints]).is_some() => {
            return Ok(Some("commas in numbers are read as decimal marks"));
        }
        None => error!(InvalidInput, "{comma}, whose comma may separate thousands or a fraction"),
    };
    Err(unclear.advise(
        "save it with decimal points, and nothing between thousands, or keep a column as it is \
         written with --cast NAME=text",
    ))
}
