/// Writes the builder methods of a struct of options, each of which assigns to one field.
#[doc(hidden)]
#[macro_export]
macro_rules! setters {
    ($(
        $(#[$about:meta])*
        fn $name:ident($($argument:ident: $type:ty),*) => $($field:ident).+ = $value:expr;
    )*) => {$(
        $(#[$about])*
        pub fn $name(mut self, $($argument: $type),*) -> Self {
            self.$($field).+ = $value;
            self
        }
    )*};
}
