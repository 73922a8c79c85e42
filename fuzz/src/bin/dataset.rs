#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = replaydb_fuzz::dataset(input));
