//! A table's own attributes. They may be large, and seldom change, so its record only names them.

use crate::model::{Attributes, Result};
use crate::storage::column::{Outbox, read_bytes};
use crate::storage::shared::Storage;
use crate::storage::store::records::{decode_attributes, encode_attributes};
use crate::storage::store::{Extent, Snapshot};

#[derive(Default)]
pub(crate) struct TableAttributes {
    /// Empty for none.
    encoded: Vec<u8>,
    saved: Extent,
    is_changed: bool,
}

impl TableAttributes {
    pub fn get(&self) -> Result<Attributes> {
        if self.encoded.is_empty() {
            Ok(Attributes::new())
        } else {
            decode_attributes(&self.encoded)
        }
    }

    pub fn set(&mut self, attributes: &Attributes) -> Result<()> {
        if *attributes != self.get()? {
            (self.encoded, self.is_changed) = (encode_attributes(attributes)?, true);
        }
        Ok(())
    }

    pub fn capture(&mut self, storage: &Storage, outbox: &mut Outbox) -> Extent {
        if std::mem::take(&mut self.is_changed) {
            self.saved =
                outbox.push_series(storage.new_spared_series(), self.encoded.clone().into());
        }
        self.saved
    }

    pub fn catch_up(&mut self, saved: Extent, snapshot: &Snapshot<'_>) -> Result<()> {
        if saved != self.saved {
            *self = Self { encoded: read_bytes(snapshot, saved)?, saved, is_changed: false };
        }
        Ok(())
    }
}
