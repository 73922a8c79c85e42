//! Finding values in a file without the library's help. Each starts with a *tag* of random bytes.

use std::collections::BTreeMap;

pub fn tag_of(value: &[u8]) -> u64 {
    u64::from_le_bytes(*value.first_chunk().unwrap())
}

/// Where the first and the last copy of each of `tags` start, for those that the file has.
pub fn find(file: &[u8], tags: impl IntoIterator<Item = u64>) -> BTreeMap<u64, [usize; 2]> {
    const FILTER: usize = 1 << 20;
    let mut tags = Vec::from_iter(tags);
    tags.sort_unstable();
    let (mut may_be_tag, mut found, mut window) = (vec![false; FILTER], BTreeMap::new(), 0);
    tags.iter().for_each(|&tag| may_be_tag[tag as usize % FILTER] = true);
    for (position, &byte) in file.iter().enumerate() {
        window = window >> 8 | u64::from(byte) << 56;
        if may_be_tag[window as usize % FILTER] && tags.binary_search(&window).is_ok() {
            found.entry(window).or_insert([position - 7; 2])[1] = position - 7;
        }
    }
    found
}

/// Flips a bit in every copy of `value`, since free space may hold older ones. Returns their count.
pub fn spoil(file: &mut [u8], value: &[u8]) -> usize {
    let places = Vec::from_iter((0..file.len()).filter(|&at| file[at..].starts_with(value)));
    places.iter().for_each(|&at| file[at + 7] ^= 0x10);
    places.len()
}
