//! Why there is no step to draw, in the user's terms.

use crate::index::{Episodes, ViewKey};
use crate::model::{Error, error};

#[cold]
pub(crate) fn shortage(key: Option<&ViewKey>, episodes: &Episodes, has_windows: bool) -> Error {
    let Some(key) = key.filter(|_| episodes.live_steps > 0) else {
        return error!(NothingToSample, "it has no steps to sample");
    };
    let (rule, chosen) = (key.rule, episodes.stretches().filter(|s| key.includes(s.episode)));
    let Some(longest) = chosen.map(|stretch| rule.usable(&stretch.outline)).max() else {
        return error!(NothingToSample, "none of the chosen episodes has a live step");
    };
    match longest {
        0 => error!(
            NothingToSample,
            "none of its {} steps is a transition: each is the last of its episode, is not \
                 terminated, and has no next observation",
            episodes.live_steps
        ),
        _ if rule.is_whole => error!(
            NothingToSample,
            "no episode has ended and still has all its steps; end one with a flag or end_episode"
        ),
        _ if rule.ahead == u32::MAX && episodes.stretches().all(|s| s.outline.end.is_none()) => {
            error!(NothingToSample, "no episode has ended; wait for one, or call end_episode")
        }
        longest if has_windows && longest >= rule.span => error!(
            NothingToSample,
            "every step's window, from {} before it to {} after, reaches a step that has been \
                 removed or is still to come; write more steps, or end the open episodes",
            rule.behind,
            rule.ahead
        ),
        _ if rule.is_across_episodes => {
            error!(NothingToSample, "no stream has {} steps in a row that can be drawn", rule.span)
        }
        longest if longest < rule.span && !rule.allows_short => error!(
            NothingToSample,
            "a slice of {} steps is longer than every episode; the longest has {longest}",
            rule.span
        ),
        _ if rule.stride > 1 => error!(
            NothingToSample,
            "no slice of {} steps can start at a multiple of {} steps from its episode's beginning; write more steps, or use a smaller stride",
            rule.span,
            rule.stride
        ),
        _ if rule.allows_short => error!(
            NothingToSample,
            "no episode has {} steps in a row that can be drawn, and a shorter one is padded \
                 only once it has ended",
            rule.span
        ),
        _ => error!(
            NothingToSample,
            "no step that could be drawn still has the {} before it that its frame stack needs",
            rule.behind
        ),
    }
}
