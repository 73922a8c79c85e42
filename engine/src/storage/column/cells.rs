//! Copying one narrow field out of many rows, with moves of constant sizes. Those cost less than a
//! call to `memcpy`.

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
        match self.width {
            0 => {}
            1 => self.copy_by::<1, 0>(first, sources),
            2..4 => self.copy_by::<2, 2>(first, sources),
            4 => self.copy_by::<4, 0>(first, sources),
            5..=8 => self.copy_by::<4, 4>(first, sources),
            9..=16 => self.copy_by::<8, 8>(first, sources),
            17..=32 => self.copy_by::<16, 16>(first, sources),
            33..=48 => self.copy_by::<32, 16>(first, sources),
            49..=64 => self.copy_by::<32, 32>(first, sources),
            65..=80 => self.copy_by::<64, 16>(first, sources),
            81..=96 => self.copy_by::<64, 32>(first, sources),
            97..=128 => self.copy_by::<64, 64>(first, sources),
            129..=256 => self.copy_by::<128, 128>(first, sources),
            _ => self.copy_by::<256, 256>(first, sources),
        }
    }

    /// The two moves may overlap.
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
                cell[..HEAD].copy_from_slice(&source[..HEAD]);
                cell[width - TAIL..].copy_from_slice(&source[width - TAIL..]);
            }
            rest = later;
        }
    }
}
