//! Reads keyword arguments into the library's options, by the names and types that those have there.

use std::fmt::{self, Display};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

use crate::arguments::{Object, choice, whole};
use crate::errors::{at, invalid};

/// An enum of the library's, by the name of its variant.
pub fn variant<T: DeserializeOwned>(py: Python<'_>, name: &str, given: &str) -> PyResult<T> {
    read(name, given.into_pyobject(py)?.into_any())
}

/// A struct of options takes the keywords that it knows out of the `dict` that is given.
pub fn read<T: DeserializeOwned>(name: &str, value: Object<'_>) -> PyResult<T> {
    T::deserialize(Keyword { name, value }).map_err(|raised| raised.0)
}

/// Takes a keyword out of a `dict`. `None` counts as left out.
pub fn take<'py>(keywords: &Object<'py>, name: &str) -> PyResult<Option<Object<'py>>> {
    let value = keywords.call_method1("pop", (name, keywords.py().None()))?;
    Ok(Some(value).filter(|value| !value.is_none()))
}

pub fn extract<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Object<'py>) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| at(value.py(), name, cause.into()))
}

struct Keyword<'a, 'py> {
    name: &'a str,
    value: Object<'py>,
}

impl<'de> Deserializer<'de> for Keyword<'_, '_> {
    type Error = Raised;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Raised> {
        if !self.value.is_instance_of::<pyo3::types::PyDict>() {
            return self.deserialize_any(visitor);
        }
        let mut given = Vec::new();
        for &name in names {
            given.extend(take(&self.value, name)?.map(|value| (name, Keyword { name, value })));
        }
        visitor.visit_map(MapDeserializer::new(given.into_iter()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Raised> {
        let choices = Vec::from_iter(variants.iter().map(|&variant| (variant, variant)));
        let given: String = extract(self.name, &self.value)?;
        visitor.visit_enum(choice(self.name, &given, &choices)?.into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Raised> {
        visitor.visit_some(self)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Raised> {
        visitor.visit_bool(extract(self.name, &self.value)?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Raised> {
        visitor.visit_u64(whole(self.name, &self.value)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Raised> {
        visitor.visit_f64(extract(self.name, &self.value)?)
    }

    /// An option of any other type needs limits of its own, so the caller must take it out first.
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Raised> {
        Err(PyTypeError::new_err(format!("there is no option '{}'", self.name)).into())
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 f32 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_, Raised> for Keyword<'_, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[derive(Debug)]
struct Raised(PyErr);

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl Display for Raised {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Raised {}

impl de::Error for Raised {
    fn custom<T: Display>(message: T) -> Self {
        Self(invalid(message))
    }
}
