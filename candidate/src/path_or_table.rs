//! Reads a key that is a path, or a table with that path and more. Unlike an untagged enum, it keeps the table's errors.

use std::marker::PhantomData;
use std::path::PathBuf;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};

struct PathOrTable<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + From<PathBuf>> Visitor<'de> for PathOrTable<T> {
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a path or a table")
    }

    fn visit_str<E: Error>(self, path: &str) -> Result<T, E> {
        Ok(PathBuf::from(path).into())
    }

    fn visit_map<M: MapAccess<'de>>(self, table: M) -> Result<T, M::Error> {
        T::deserialize(MapAccessDeserializer::new(table))
    }
}

pub fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de> + From<PathBuf>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    value.deserialize_any(PathOrTable(PhantomData)).map(Some)
}
