//! How a trace names one of an allocator's functions.

use std::fmt;
use std::hash::BuildHasher;
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, MutexGuard};

use foldhash::HashMap;

use crate::limits;

/// An interned name, so that an event stays small. Files and messages hold the text, never the number.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Label(u16);

struct Table {
    texts: Vec<&'static str>,
    numbers: HashMap<&'static str, u16>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> =
        LazyLock::new(|| Mutex::new(Table { texts: vec![""], numbers: [("", 0)].into_iter().collect() }));
    TABLE.lock().expect("nothing panics under it")
}

impl Label {
    pub fn as_str(self) -> &'static str {
        table().texts[usize::from(self.0)]
    }

    /// A number that stands for it in every process of this program.
    pub fn digest(self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(self.as_str())
    }
}

impl FromStr for Label {
    type Err = String;

    /// Replaces all but letters, digits, `.` and `_`, so that a label is plain text everywhere.
    fn from_str(text: &str) -> Result<Self, String> {
        let plain = |byte: u8| if byte.is_ascii_alphanumeric() || byte == b'.' { char::from(byte) } else { '_' };
        if text.len() > limits::LABEL_BYTES {
            return Err(format!("a function's label is past the limit of {} bytes", limits::LABEL_BYTES));
        }
        let (text, mut table) = (text.bytes().map(plain).collect::<String>(), table());
        if let Some(&number) = table.numbers.get(&text[..]) {
            return Ok(Self(number));
        }
        let number = u16::try_from(table.texts.len());
        let number = number.map_err(|_| format!("more than the limit of {} labels of functions", u16::MAX))?;
        let text = &*text.leak();
        table.texts.push(text);
        table.numbers.insert(text, number);
        Ok(Self(number))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl serde::Serialize for Label {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> serde::Deserialize<'de> for Label {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
