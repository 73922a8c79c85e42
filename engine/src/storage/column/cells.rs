//! Copying one narrow field out of many rows, or into them, with moves of constant sizes. Those
//! cost less than a call to `memcpy`.

/// Calls `$copy::<HEAD, TAIL>`, with the two moves that cover `$width` bytes.
macro_rules! by_width {
    ($width:expr, $($copy:ident).+($($argument:expr),*)) => {
        by_width!(@arms $width, [$($copy).+], ($($argument),*))
    };
    (@arms $width:expr, [$($copy:tt)+], $arguments:tt) => {
        match $width {
            0 => {}
            1 => $($copy)+::<1, 0> $arguments,
            2..4 => $($copy)+::<2, 2> $arguments,
            4 => $($copy)+::<4, 0> $arguments,
            5..=8 => $($copy)+::<4, 4> $arguments,
            9..=16 => $($copy)+::<8, 8> $arguments,
            17..=32 => $($copy)+::<16, 16> $arguments,
            33..=48 => $($copy)+::<32, 16> $arguments,
            49..=64 => $($copy)+::<32, 32> $arguments,
            65..=80 => $($copy)+::<64, 16> $arguments,
            81..=96 => $($copy)+::<64, 32> $arguments,
            97..=128 => $($copy)+::<64, 64> $arguments,
            129..=256 => $($copy)+::<128, 128> $arguments,
            _ => $($copy)+::<256, 256> $arguments,
        }
    };
}

/// Both have one length. The two moves may overlap.
#[inline(always)]
fn copy_cell<const HEAD: usize, const TAIL: usize>(source: &[u8], cell: &mut [u8]) {
    let width = cell.len();
    cell[..HEAD].copy_from_slice(&source[..HEAD]);
    cell[width - TAIL..].copy_from_slice(&source[width - TAIL..]);
}

/// An array that takes `width` bytes at `offset` of each row.
pub(super) struct CellCopier<'a> {
    pub offset: usize,
    pub width: usize,
    pub out: &'a mut [u8],
}

impl CellCopier<'_> {
    /// Fills the cells from number `first` on. An empty source leaves its cell as it is.
    #[inline(always)]
    pub fn copy<'s>(&mut self, first: usize, sources: impl Iterator<Item = &'s [u8]>) {
        by_width!(self.width, self.copy_by(first, sources));
    }

    #[inline(always)]
    fn copy_by<'s, const HEAD: usize, const TAIL: usize>(
        &mut self,
        first: usize,
        sources: impl Iterator<Item = &'s [u8]>,
    ) {
        let (offset, width) = (self.offset, self.width);
        let Some(mut rest) = self.out.get_mut(first * width..) else { return };
        for source in sources {
            let Some((cell, later)) = rest.split_at_mut_checked(width) else { return };
            if let Some(source) = source.get(offset..offset + width) {
                copy_cell::<HEAD, TAIL>(source, cell);
            }
            rest = later;
        }
    }
}

/// Copies `values` of `width` to the start of each of the rows, which lie a stride apart.
pub(super) fn scatter(values: &[u8], width: usize, (rows, stride): (&mut [u8], usize)) {
    by_width!(width, scatter_by(values, width, (rows, stride)));
}

fn scatter_by<const HEAD: usize, const TAIL: usize>(
    values: &[u8],
    width: usize,
    (rows, stride): (&mut [u8], usize),
) {
    for (value, row) in values.chunks_exact(width).zip(rows.chunks_mut(stride)) {
        copy_cell::<HEAD, TAIL>(value, &mut row[..width]);
    }
}
