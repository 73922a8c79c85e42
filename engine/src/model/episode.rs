use super::attributes::Attributes;

/// The flags of an episode's last step. With neither, the episode was cut.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct End {
    pub terminated: bool,
    pub truncated: bool,
}

/// How an episode ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum EndReason {
    /// Its last step has `terminated` set.
    Terminated,
    /// Its last step has only `truncated` set.
    Truncated,
    /// It ended with neither flag: on request, at a reopen or restore, at the end of an imported
    /// file, or at a discontinuity. In sampled batches its last step reads as truncated.
    Cut,
}

impl EndReason {
    /// `terminated`, `truncated` or `cut`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Terminated => "terminated",
            Self::Truncated => "truncated",
            Self::Cut => "cut",
        }
    }

    pub(crate) fn of(end: End) -> Self {
        match end {
            End { terminated: true, .. } => Self::Terminated,
            End { truncated: true, .. } => Self::Truncated,
            _ => Self::Cut,
        }
    }
}

/// One entry of [`Table::episodes`](crate::Table::episodes).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EpisodeInfo {
    /// Unique in the table, and stable.
    pub id: u64,
    /// How many of its steps are live.
    pub len: u64,
    /// Whether it has lost steps, which under the default remover are its first.
    pub is_clipped: bool,
    /// The sum of the live steps' rewards, if the table's `reward` is one number.
    pub total_reward: Option<f64>,
    /// `None` while it is open.
    pub end: Option<EndReason>,
    /// Its attributes.
    pub attributes: Attributes,
}
