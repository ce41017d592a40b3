//! The description of one of an allocator's functions: `[[function]]` in a manifest or in `interfaces/`.

use lmatrace::{Entry, Label, Verb, limits};
use serde::{Deserialize, Serialize};

/// As many as x86-64 passes in registers.
pub const MOST_ARGS: usize = 6;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Function {
    /// The whole symbol.
    pub name: String,
    /// What a trace calls it. One symbol may be described several times, with other numbers among its arguments.
    #[serde(default)]
    pub label: Label,
    /// The symbol is a table, and the function's address is this word of it.
    pub slot: Option<usize>,
    #[serde(deserialize_with = "crate::any_case::deserialize")]
    pub does: Does,
    #[serde(default, deserialize_with = "crate::any_case::deserialize")]
    pub args: Vec<Arg>,
    #[serde(default, deserialize_with = "crate::any_case::deserialize")]
    pub returns: Option<Returns>,
    /// A new block is all zeros, and so is the new part of one that has grown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zeroes: bool,
    /// What must be true of a block that it is given.
    #[serde(default, rename = "takes", skip_serializing_if = "is_default", deserialize_with = "one_or_many")]
    pub conditions: Vec<Takes>,
    /// It may be given null for a block, as C's `free` and `realloc` may.
    #[serde(default, skip_serializing_if = "is_default")]
    pub takes_null: bool,
    /// The C function that it is, which brings that function's rules for alignments and sizes.
    #[serde(default, deserialize_with = "crate::any_case::deserialize")]
    pub via: Option<Entry>,
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "crate::any_case::deserialize")]
    pub family: Family,
    /// Bounds on the size of a block or of a region.
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    /// The alignment that each of its blocks has, or that its region needs.
    pub align: Option<u64>,
    /// It throws or aborts where others return null.
    #[serde(default, skip_serializing_if = "is_default")]
    pub throws: bool,
    /// For `init`: the allocator also takes memory from the system, so a block may lie outside every region.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_memory: bool,
    /// For `heap_new`: a block of such a heap may be moved only by a function that takes the heap. The description passes
    /// this on to those functions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub binds_blocks: bool,
    /// Its author vouches for the description, so a failure of its first plain use is a finding.
    #[serde(default, skip_serializing_if = "is_default")]
    pub confirmed: bool,
    /// Where a manifest describes it. A shipped description has none.
    pub line: Option<usize>,
}

fn one_or_many<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Takes>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`takes` is plain, aligned, zeroed or unresized, or a list of them")]
    enum Words {
        One(Takes),
        Many(Vec<Takes>),
    }
    Ok(match crate::any_case::deserialize(deserializer)? {
        Words::One(word) => vec![word],
        Words::Many(words) => words,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Does {
    Alloc,
    Realloc,
    Grow,
    Shrink,
    /// Never moves the block, and may fail.
    Resize,
    Free,
    FreeBatch,
    UsableSize,
    Maintain,
    Check,
    /// Called once, before any thread starts.
    Init,
    Extend,
    HeapNew,
    HeapDelete,
    HeapDestroy,
    HeapReset,
    Mark,
    Rewind,
    ThreadInit,
    ThreadDone,
}

impl Does {
    /// `None` where a trace cannot name such a function.
    pub fn verb(self) -> Option<Verb> {
        match self {
            Does::Grow | Does::Shrink | Does::Resize => Some(Verb::Realloc),
            Does::FreeBatch | Does::ThreadInit | Does::ThreadDone => None,
            Does::Alloc => Some(Verb::Alloc),
            Does::Realloc => Some(Verb::Realloc),
            Does::Free => Some(Verb::Free),
            Does::UsableSize => Some(Verb::UsableSize),
            Does::Maintain => Some(Verb::Maintain),
            Does::Check => Some(Verb::Check),
            Does::Init => Some(Verb::Init),
            Does::Extend => Some(Verb::Extend),
            Does::HeapNew => Some(Verb::HeapNew),
            Does::HeapDelete => Some(Verb::HeapDelete),
            Does::HeapDestroy => Some(Verb::HeapDestroy),
            Does::HeapReset => Some(Verb::HeapReset),
            Does::Mark => Some(Verb::Mark),
            Does::Rewind => Some(Verb::Rewind),
        }
    }

    /// The arguments that such a function must have, and those that it may have beside `heap`.
    fn arguments(self) -> (&'static [Value], &'static [Value]) {
        use Value::*;
        match self {
            Does::Alloc => (&[Size], &[Count, Align, Out]),
            Does::Realloc | Does::Grow | Does::Shrink => (&[Block, Size], &[Count, Align, OldSize, OldAlign, Out]),
            Does::Resize => (&[Block, Size], &[Count, OldSize, OldAlign]),
            Does::Free => (&[Block], &[OldSize, OldAlign]),
            Does::FreeBatch => (&[Block, Count], &[]),
            Does::UsableSize => (&[Block], &[]),
            Does::Init => (&[], &[Region, RegionSize, Out]),
            Does::Extend => (&[RegionSize], &[Region]),
            Does::HeapNew | Does::Mark => (&[], &[Out]),
            Does::Rewind => (&[], &[Mark]),
            _ => (&[], &[]),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "an argument is size, count, align, block, blocks, old_size, old_align, heap, out, region, region_size, \
                 mark, or a number"
)]
pub enum Arg {
    Value(Value),
    Number(i64),
    Text {
        text: String,
    },
    /// This word of the table with this name.
    Word {
        table: String,
        slot: usize,
    },
    /// The logarithm of an alignment among flags, as jemalloc has it.
    Log {
        log2: Value,
        #[serde(default)]
        plus: u32,
    },
}

impl Arg {
    fn value(&self) -> Option<Value> {
        if let Arg::Value(value) | Arg::Log { log2: value, .. } = *self { Some(value) } else { None }
    }
}

/// An argument that differs from call to call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Value {
    /// Of each element, where there is a `Count`.
    Size,
    Count,
    Align,
    /// For `FreeBatch`, an array of `Count` blocks.
    #[serde(alias = "blocks")]
    Block,
    OldSize,
    OldAlign,
    Heap,
    /// Where the new block, heap or mark is stored.
    Out,
    Region,
    RegionSize,
    Mark,
}

/// What the result means, where it is not simply a block or nothing. `runtime/calls.c` mirrors the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Returns {
    /// A failure is null, or a negative errno cast to a pointer.
    BlockOrErrno = 1,
    /// 0 or an errno, as for `posix_memalign`.
    Errno,
    /// A status of `lma_port.h`.
    PortStatus,
    /// True is success.
    Bool,
    /// The size that the block now has.
    Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Takes {
    Plain,
    Aligned,
    Zeroed,
    Unresized,
}

/// A block goes only to functions of the family that made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    #[default]
    Malloc,
    New,
    NewArray,
}

impl Function {
    #[inline(always)]
    pub fn takes(&self, value: Value) -> bool {
        self.args.iter().any(|arg| arg.value() == Some(value))
    }

    #[inline(always)]
    pub fn returns_status(&self) -> bool {
        matches!(self.returns, Some(Returns::Errno | Returns::PortStatus))
    }

    /// Whether the result of a function that gives no block reports a failure.
    pub fn has_failed(&self, result: u64) -> bool {
        match self.returns {
            Some(Returns::Bool) => result as u8 == 0,
            _ => (self.returns_status() || self.does == Does::Check) && result as i32 != 0,
        }
    }

    /// The sizes of the regions that it is given. Few allocators check that a first one has room for their records.
    pub fn region_sizes(&self) -> std::ops::RangeInclusive<u64> {
        let usual = match self.does {
            Does::Init => 64 << 10,
            _ if self.takes(Value::Region) => 4096,
            _ => 1,
        };
        let most = self.max_size.unwrap_or(limits::REGION_BYTES).min(limits::REGION_BYTES);
        self.min_size.unwrap_or(usual).clamp(1, most)..=most
    }

    /// The least alignment of a region that it is given. By default that is what `malloc` would give.
    pub fn region_align(&self) -> u64 {
        self.align.unwrap_or(16)
    }

    /// For a message.
    pub fn mention(&self) -> String {
        let place = self.line.map(|line| format!(" in line {line} of the manifest")).unwrap_or_default();
        format!("the function {}{place}", self.name)
    }

    /// The error for a description that cannot be right.
    pub(crate) fn refusal(&self, cause: &str) -> String {
        format!("line {} of the manifest: the function {} {cause}", self.line.unwrap_or(0), self.name)
    }

    /// Takes the functions of the manifest with this `text`.
    pub(crate) fn of_manifest(functions: Vec<toml::Spanned<Self>>, text: &str) -> Result<Vec<Self>, String> {
        let located = functions.into_iter().map(|function| {
            let line = 1 + text.bytes().take(function.span().start).filter(|&byte| byte == b'\n').count();
            Self { line: Some(line), ..function.into_inner() }
        });
        located.map(Self::completed).collect()
    }

    /// Fills in what goes without saying, and refuses a description that contradicts itself.
    pub(crate) fn completed(mut self) -> Result<Self, String> {
        if self.takes(Value::Out) {
            self.returns.get_or_insert(Returns::Errno);
        }
        if self.label == Label::default() {
            self.label = self.name[..self.name.floor_char_boundary(200)].parse()?;
        }
        match self.wrong_argument().or_else(|| self.wrong_key()) {
            Some(cause) => Err(self.refusal(&cause)),
            None => Ok(self),
        }
    }

    fn wrong_argument(&self) -> Option<String> {
        use Value::*;
        let (needed, optional) = self.does.arguments();
        let values: Vec<_> = self.args.iter().filter_map(Arg::value).collect();
        let may_take = |value: &Value| match value {
            Heap => !matches!(self.does, Does::Init | Does::HeapNew),
            _ => needed.contains(value) || optional.contains(value),
        };
        let is_wrong_log = |arg: &Arg| matches!(arg, Arg::Log { log2, .. } if !matches!(log2, Align | OldAlign));
        Some(if let Some(value) = needed.iter().find(|&&value| !self.takes(value)) {
            format!("needs the argument \"{value}\"")
        } else if let Some(value) = values.iter().find(|value| !may_take(value)) {
            let hint = match (value, self.does) {
                (Size | Align, Does::Free) | (Align, Does::Resize) => format!("; the block's own is \"old_{value}\""),
                (Size, Does::Init | Does::Extend) => "; a region's is \"region_size\"".into(),
                (Region | RegionSize, _) => "; only init and extend take a region".into(),
                _ => String::new(),
            };
            format!("has no use for the argument \"{value}\"{hint}")
        } else if self.args.len() > MOST_ARGS {
            format!("has more than {MOST_ARGS} arguments")
        } else if self.args.iter().any(is_wrong_log) {
            "can have `log2` only of \"align\" or \"old_align\"".into()
        } else if self.does == Does::Init && self.takes(Region) != self.takes(RegionSize) {
            "needs both \"region\" and \"region_size\", or neither".into()
        } else {
            // A function may well take its block's alignment twice, as the old and as the new one.
            let is_repeated = |value: &&Value| values.iter().filter(|other| other == value).count() > 1;
            format!("has the argument \"{}\" twice", values.iter().filter(|&&it| it != OldAlign).find(is_repeated)?)
        })
    }

    fn wrong_key(&self) -> Option<String> {
        let verb = self.does.verb();
        let (requests, has_region) = (verb.is_some_and(Verb::requests), self.takes(Value::RegionSize));
        let has_block = self.takes(Value::Block) && self.does != Does::FreeBatch;
        let keys = [
            ("zeroes", self.zeroes, requests && self.does != Does::Shrink),
            ("takes", !self.conditions.is_empty(), has_block),
            ("takes_null", self.takes_null, has_block),
            ("via", self.via.is_some(), self.does == Does::Alloc),
            ("family", self.family != Family::Malloc, requests || has_block),
            ("min_size", self.min_size.is_some(), requests || has_region || self.takes(Value::OldSize)),
            ("max_size", self.max_size.is_some(), requests || has_region),
            ("align", self.align.is_some(), has_region || self.does == Does::Alloc && !self.takes(Value::Align)),
            ("throws", self.throws, requests),
            ("binds_blocks", self.binds_blocks, self.does == Does::HeapNew),
            ("own_memory", self.own_memory, self.does == Does::Init),
        ];
        if let Some((key, ..)) = keys.iter().find(|&&(_, is_given, may_be)| is_given && !may_be) {
            return Some(format!("cannot have `{key}` with does = \"{}\" and these arguments", self.does));
        }
        let gives_result = requests && self.does != Does::Resize || matches!(self.does, Does::HeapNew | Does::Mark);
        let cause = match self.returns {
            _ if (gives_result || self.takes(Value::Out)) && self.takes(Value::Out) != self.returns_status() => {
                "must return a status exactly if it has the argument \"out\""
            }
            Some(Returns::Size) if self.does != Does::Resize => "can return a size only with does = \"resize\"",
            Some(Returns::Bool) if !matches!(self.does, Does::Resize | Does::Check | Does::Init | Does::Extend) => {
                "can return a bool only if it does resize, check, init or extend"
            }
            _ if [Takes::Plain, Takes::Aligned].iter().all(|it| self.conditions.contains(it)) => {
                "takes only blocks that are both plain and aligned, and there are none"
            }
            _ if self.align.is_some_and(|align| !align.is_power_of_two() || align > limits::REGION_ALIGN) => {
                "needs an `align` that is a power of two, up to 64 MiB"
            }
            _ if self.max_size.is_some_and(|most| most < self.min_size.unwrap_or(1).max(1)) => {
                "leaves no size between `min_size` and `max_size`"
            }
            _ => return None,
        };
        Some(cause.into())
    }

    /// The call in C. `callee` and `value` spell the function and each argument.
    pub fn call_in_c(
        &self,
        callee: &str,
        value: impl Fn(Value) -> String,
        word: impl Fn(&str, usize) -> String,
    ) -> String {
        let spell = |arg: &Arg| match arg {
            Arg::Value(wanted) => value(*wanted),
            Arg::Number(number) => number.to_string(),
            Arg::Text { text } => c_string(text),
            Arg::Word { table, slot } => word(table, *slot),
            Arg::Log { log2, plus: 0 } => format!("__builtin_ctzl({})", value(*log2)),
            Arg::Log { log2, plus } => format!("__builtin_ctzl({}) + {plus}", value(*log2)),
        };
        format!("{callee}({})", self.args.iter().map(spell).collect::<Vec<_>>().join(", "))
    }

    /// Its prototype in C, around `declarator`.
    pub fn type_in_c(&self, declarator: &str) -> String {
        let result = match (self.does, self.returns) {
            _ if self.returns_status() => "int ",
            (_, Some(Returns::Bool)) => "_Bool ",
            (Does::UsableSize, _) | (_, Some(Returns::Size)) => "size_t ",
            (Does::Check, _) => "int ",
            (Does::Init | Does::HeapNew | Does::Mark, _) => "void *",
            (does, _) if does.verb().is_some_and(Verb::requests) => "void *",
            _ => "void ",
        };
        let parameter = |arg: &Arg| match arg {
            Arg::Value(Value::Block | Value::Out | Value::Heap | Value::Region | Value::Mark) | Arg::Word { .. } => {
                "void *"
            }
            Arg::Value(_) => "size_t",
            Arg::Number(_) | Arg::Log { .. } => "long",
            Arg::Text { .. } => "const char *",
        };
        let parameters = self.args.iter().map(parameter).collect::<Vec<_>>().join(", ");
        format!("{result}{declarator}({})", if parameters.is_empty() { "void" } else { &parameters })
    }
}

/// A C string literal. Nothing in the text can end it or form a trigraph.
pub fn c_string(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}
