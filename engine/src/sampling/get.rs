//! The options for reading chosen steps, which are those of a sampler that say what a batch has.

use serde::{Deserialize, Serialize};

use super::options::{SamplerOptions, WindowPad};

/// Settings for [`Table::get_with`](crate::Table::get_with). Each means what it does for a sampler.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[must_use]
pub struct GetOptions(pub(crate) SamplerOptions);

impl GetOptions {
    /// Every field, as it was written.
    pub fn new() -> Self {
        Self::default()
    }

    /// See [`SamplerOptions::fields`].
    pub fn fields(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(self.0.fields(names))
    }

    /// See [`SamplerOptions::window`].
    pub fn window(self, name: impl Into<String>, offsets: impl IntoIterator<Item = i64>) -> Self {
        Self(self.0.window(name, offsets))
    }

    /// See [`WindowPad`].
    pub fn window_pad(self, pad: WindowPad) -> Self {
        Self(self.0.window_pad(pad))
    }

    /// See [`SamplerOptions::resize`].
    pub fn resize(self, name: impl Into<String>, height: usize, width: usize) -> Self {
        Self(self.0.resize(name, height, width))
    }

    /// See [`SamplerOptions::channels_first`].
    pub fn channels_first(self, channels_first: bool) -> Self {
        Self(self.0.channels_first(channels_first))
    }

    /// Only `fields`, if there are any.
    #[doc(hidden)]
    pub fn only(fields: Option<&[&str]>) -> Self {
        fields.into_iter().fold(Self::new(), |options, names| options.fields(names.iter().copied()))
    }

    pub(crate) fn has_windows(&self) -> bool {
        !self.0.windows.is_empty()
    }

    /// For the bindings, which read both kinds alike, and for a server. It keeps what applies.
    #[doc(hidden)]
    pub fn of(options: SamplerOptions) -> Self {
        let SamplerOptions { fields, windows, window_pad, resize, channels_first, .. } = options;
        let others = SamplerOptions::new();
        Self(SamplerOptions { fields, windows, window_pad, resize, channels_first, ..others })
    }
}
