//! Reads a log's rows in another order, by way of a temporary file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use engine::model::{Array, Context, Result, memory};

use super::parts::{FileRows, ScannedLog};
use crate::import::source::{Part, SourceBlock};
use crate::values::zeroed;

const DECODED_BYTES: usize = 8 << 20;
const MAX_BLOCK_BYTES: u64 = 32 << 20;
const TEMPORARY: &str = "the temporary file in which its episodes are regrouped";

pub(super) struct Regrouped {
    log: Arc<ScannedLog>,
    /// Each row's values side by side, a string or a ragged one after its length.
    file: BufReader<File>,
    /// Where each row starts, and the last ends.
    offsets: Vec<u64>,
    position: u64,
    rows_read: usize,
}

impl Regrouped {
    pub fn new(log: Arc<ScannedLog>, step_bytes: usize) -> Result<Self> {
        let mut out = BufWriter::new(tempfile::tempfile().at(|| TEMPORARY)?);
        let mut offsets = memory::with_capacity(log.order.as_ref().map_or(0, Vec::len) + 1)?;
        let (mut end, wanted) = (0, (DECODED_BYTES / step_bytes.max(1)).max(1));
        offsets.push(end);
        for (number, file) in log.files.iter().enumerate() {
            let mut source = FileRows::open(log.clone(), number).map_err(|e| file.blame(e))?;
            let mut is_done = false;
            while !is_done {
                let (block, is_last) = source.read(wanted).map_err(|e| file.blame(e))?;
                for row in 0..block.rows {
                    end += write_row(&mut out, &block.arrays, row).at(|| TEMPORARY)?;
                    offsets.push(end);
                }
                is_done = is_last;
            }
        }
        let mut file = out.into_inner().map_err(io::Error::from).at(|| TEMPORARY)?;
        file.rewind().at(|| TEMPORARY)?;
        Ok(Self { log, file: BufReader::new(file), offsets, position: 0, rows_read: 0 })
    }

    fn read_row(&mut self, from: usize, arrays: &mut [Array], to: usize) -> io::Result<()> {
        self.file.seek_relative(self.offsets[from] as i64 - self.position as i64)?;
        self.position = self.offsets[from + 1];
        for array in arrays {
            if !array.has_items() {
                self.file.read_exact(array.rows_mut(to..to + 1))?;
                continue;
            }
            let (mut len, item) = ([0; size_of::<usize>()], &mut array.items_mut()[to]);
            self.file.read_exact(&mut len)?;
            item.resize(usize::from_le_bytes(len), 0);
            self.file.read_exact(item)?;
        }
        Ok(())
    }
}

/// Returns the bytes that it has written.
fn write_row(out: &mut impl Write, arrays: &[Array], row: usize) -> io::Result<u64> {
    let mut written = 0;
    for array in arrays {
        let value = array.row(row);
        if array.has_items() {
            out.write_all(&value.len().to_le_bytes())?;
            written += size_of::<usize>();
        }
        out.write_all(value)?;
        written += value.len();
    }
    Ok(written as u64)
}

impl Part for Regrouped {
    fn read(&mut self, rows: usize) -> Result<(SourceBlock, bool)> {
        let (log, start) = (self.log.clone(), self.rows_read);
        let left = log.order.as_ref().and_then(|order| order.get(start..)).unwrap_or_default();
        // Strings and ragged values may be far longer than they are taken to be.
        let mut bytes = 0;
        let has_room = |&&row: &&u32| {
            let before = bytes;
            bytes += self.offsets[row as usize + 1] - self.offsets[row as usize];
            before < MAX_BLOCK_BYTES
        };
        let rows = left.iter().take(rows).take_while(has_room).count();
        let arrays = log.picks.iter().map(|pick| zeroed(&pick.field, rows));
        let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
        for (to, &from) in left[..rows].iter().enumerate() {
            self.read_row(from as usize, &mut arrays, to).at(|| TEMPORARY)?;
        }
        self.rows_read += rows;
        Ok((log.block(start, rows, arrays), rows == left.len()))
    }

    fn skip(&mut self, rows: u64) -> bool {
        self.rows_read = rows as usize;
        true
    }
}
