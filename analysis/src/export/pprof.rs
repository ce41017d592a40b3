//! pprof's profile.proto, compressed with gzip. The messages have only the fields that are written.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;

use crate::by_site::BySite;
use crate::profile::Usage;

type SampleType = (&'static str, &'static str, fn(&Usage) -> f64);

/// The first four are those of Go's heap profiles. Readers show the last one unless they are asked for another.
const SAMPLE_TYPES: [SampleType; 6] = [
    ("alloc_objects", "count", |it| it.allocated.blocks),
    ("alloc_space", "bytes", |it| it.allocated.bytes),
    ("inuse_objects", "count", |it| it.at_end.blocks),
    ("inuse_space", "bytes", |it| it.at_end.bytes),
    ("peak_objects", "count", |it| it.at_peak.blocks),
    ("peak_space", "bytes", |it| it.at_peak.bytes),
];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(uint64, tag = 10)]
    duration_nanos: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = 1)]
    name: u64,
    #[prost(uint64, tag = 2)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = 2)]
    values: Vec<i64>,
}

/// It tells the reader not to look for the program's binary.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping: u64,
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
    #[prost(uint32, tag = 2)]
    line: u32,
}

/// It has no system name, since pprof would demangle that and cut the arguments of templates from it.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    file: u64,
}

pub fn write<'a>(by_site: &'a BySite, out: impl Write) -> io::Result<()> {
    let (mut strings, mut indices) = (vec![String::new()], HashMap::from_iter([("", 0)]));
    let mut string = |text: &'a str| {
        *indices.entry(text).or_insert_with(|| {
            strings.push(text.into());
            strings.len() as u64 - 1
        })
    };
    let sample_types = SAMPLE_TYPES.map(|(name, unit, _)| ValueType { name: string(name), unit: string(unit) }).into();
    let (mut functions, mut function_ids) = (Vec::new(), HashMap::default());
    let locations = by_site.frames.iter().zip(1..).map(|(frame, id)| {
        let (name, file) = (string(&frame.function), string(frame.file.as_deref().unwrap_or("")));
        let function = *function_ids.entry((name, file)).or_insert_with(|| {
            functions.push(Function { id, name, file });
            id
        });
        Location { id, mapping: 1, lines: vec![Line { function, line: frame.line.unwrap_or(0) }] }
    });
    let locations = locations.collect();
    let samples = by_site.sites.iter().map(|site| Sample {
        locations: site.stack.iter().map(|&frame| u64::from(frame) + 1).collect(),
        values: SAMPLE_TYPES.map(|(.., figure)| figure(&site.usage).round() as i64).into(),
    });
    let profile = Profile {
        sample_types,
        samples: samples.collect(),
        mappings: vec![Mapping { id: 1, has_functions: true }],
        locations,
        functions,
        strings,
        duration_nanos: by_site.summary.duration_ns.unwrap_or(0),
    };
    let mut packed = GzEncoder::new(out, flate2::Compression::default());
    packed.write_all(&profile.encode_to_vec())?;
    packed.finish().map(drop)
}
