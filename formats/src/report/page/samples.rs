//! Sample frames, texts and episode attributes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use engine::model::DType;
use maud::{Markup, html};

use super::words::{self, count, grouped, number};
use crate::report::facts::{
    Description, FieldValues, Galleries, Gallery, GalleryFrame, Summary, Texts,
};

const MOST_TEXT_FIELDS: usize = 8;
const MOST_ATTRIBUTE_EXAMPLES: usize = 3;
/// Smaller frames are enlarged, by a whole factor.
const SHOWN_SIDE: usize = 170;
const SHOWN_STRIP_WIDTH: usize = 520;

pub(super) fn frames(frames: &Galleries) -> Markup {
    html! {
        @if !frames.shown.is_empty() || frames.left_out > 0 { h3 { "Frames" } }
        @for one in &frames.shown { (gallery(one)) }
        @if frames.left_out > 0 {
            p.note {
                "Not shown, to keep the page small: " (count(frames.left_out as u64, "field")) "."
            }
        }
    }
}

fn image(frame: &GalleryFrame, (width, height): (usize, usize)) -> Markup {
    html! {
        img src={ "data:image/png;base64," (STANDARD.encode(&frame.png)) } alt=(place(frame))
            width=(width) height=(height);
    }
}

fn place(frame: &GalleryFrame) -> String {
    format!("episode {}, step {}", frame.episode, frame.position)
}

/// In one row, however narrow that makes them.
pub(super) fn episode_frames(gallery: &Gallery) -> Markup {
    html! {
        @if !gallery.frames.is_empty() {
            div.frames.film[gallery.geometry.panels() == 1] { @for frame in &gallery.frames {
                figure {
                    (image(frame, gallery.geometry.size()))
                    figcaption { "step " (frame.position) }
                }
            } }
        }
    }
}

fn gallery(gallery: &Gallery) -> Markup {
    let Gallery { field, geometry, levels: (black, white), has_non_finite, frames } = gallery;
    let (width, height) = geometry.size();
    let zoom =
        (SHOWN_SIDE / height.max(width / geometry.panels())).min(SHOWN_STRIP_WIDTH / width).max(1);
    let notes = html! {
        @if geometry.stacked > 1 { "The last of each step’s " (geometry.stacked) " pictures. " }
        @if geometry.panels() > 1 {
            @if geometry.panels() < geometry.channels {
                "The first " (geometry.panels()) " channels"
            }
            @else { "Channels" }
            " are side by side. "
        }
        @if geometry.shrinkage() > 1 { "Shrunk " (geometry.shrinkage()) " times. " }
        @if (*black, *white) != (0.0, 255.0) && black < white {
            "Black is " (number(*black)) " and white is " (number(*white)) ". "
        }
        @if *has_non_finite { "Magenta is NaN or infinite." }
    };
    html! {
        figure.card {
            figcaption { (words::name(field.name())) " " span.type { (field) } }
            div.frames { @for frame in frames {
                figure.strip[geometry.panels() > 1] {
                    (image(frame, (width * zoom, height * zoom)))
                    figcaption { (place(frame)) }
                }
            } }
            @if !notes.0.is_empty() { p.note { (notes) } }
        }
    }
}

pub(super) fn texts(description: &Description) -> Markup {
    fn text_of(values: &FieldValues) -> Option<(&str, &Texts)> {
        let Summary::Texts(texts) = &values.summary else { return None };
        (values.field.dtype() == DType::Text && !values.is_final)
            .then_some((values.field.name(), texts))
    }
    let fields: Vec<_> = description.values.iter().filter_map(text_of).collect();
    let unlisted = fields.len().saturating_sub(MOST_TEXT_FIELDS);
    html! {
        @if !fields.is_empty() { h3 { "Texts" } }
        @for (name, texts) in fields.iter().take(MOST_TEXT_FIELDS) {
            figure.card {
                figcaption { (words::name(name)) }
                ul.texts { @for (text, steps) in &texts.examples {
                    li { (quoted(text)) span.share { (count(*steps, "step")) } }
                } }
                @if texts.distinct > texts.examples.len() {
                    p.note {
                        "The commonest of " @if texts.has_more_distinct { "the first " }
                        (grouped(texts.distinct as u64)) " different texts."
                    }
                }
            }
        }
        @if unlisted > 0 { p.note { "Not shown: " (count(unlisted as u64, "more field")) "." } }
        (attributes(description))
    }
}

fn quoted(text: &str) -> Markup {
    html! { @if text.is_empty() { span.share { "(empty)" } } @else { (words::text(text)) } }
}

fn attributes(description: &Description) -> Markup {
    let census = &description.census;
    html! {
        @if !census.attributes.is_empty() {
            h3 { "Episode attributes" }
            div.scroll { table.attributes {
                thead { tr { th { "Attribute" } th { "Examples" } } }
                tbody { @for (name, texts) in &census.attributes {
                    tr {
                        th scope="row" { (words::name(name)) }
                        td.wide {
                            @for (text, _) in texts.examples.iter().take(MOST_ATTRIBUTE_EXAMPLES) {
                                span.example { (quoted(text)) } " "
                            }
                            @if texts.distinct > MOST_ATTRIBUTE_EXAMPLES {
                                span.share { "and others" }
                            }
                        }
                    }
                } }
            } }
            @if census.has_more_attributes { p.note { "There are more attributes." } }
        }
    }
}
