mod formats;
mod source;
