#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(replaydb_fuzz::chunk(input)));
