//! Text in UTF-8, or in UTF-16 with a byte-order mark. Bytes that are neither are an error.

use std::io::{self, BufRead};

use encoding_rs_rw::{DecodingReader, MalformedError};
use engine::model::{Error, error};

/// Gives UTF-8 without the mark, up to the first fault.
pub(crate) fn decoded<R: BufRead>(bytes: R) -> DecodingReader<R> {
    DecodingReader::new(bytes, encoding_rs::UTF_8.new_decoder())
}

/// If reading [`decoded`] text has failed for its encoding, in this line.
pub(crate) fn fault(cause: &io::Error, line: u64) -> Option<Error> {
    MalformedError::wrapped_in(cause).map(|_| {
        error!(
            InvalidInput,
            "line {line} is not in UTF-8, nor in UTF-16 with a byte-order mark; save the file as \
             UTF-8"
        )
    })
}
