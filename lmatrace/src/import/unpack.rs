//! Unpacks a log, and stops one that only expands.
//!
//! A real log of a tight loop packs as well as any bomb, so calls may expand without bound. Other text may not.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

use crate::Error;

/// The text that any log may hold beside its calls. It is above the longest line.
const SLACK_BYTES: u64 = 20 << 20;
/// How much more each byte of the file allows. Names and stacks pack to about a tenth.
const SLACK_RATIO: u64 = 100;
/// What a call allows beside its own line: its line break, stray spaces and the odd line that does not add up.
const CALL_SLACK_BYTES: usize = 128;
const CALL_LINE_BYTES: usize = 8192;

/// How many bytes of text the file and its calls have allowed so far.
pub struct Credit(Cell<u64>);

impl Credit {
    /// For a line of this length that holds a call, or half of one.
    #[inline]
    pub fn note_call(&self, length: usize) {
        self.add((length.min(CALL_LINE_BYTES) + CALL_SLACK_BYTES) as u64);
    }

    fn add(&self, bytes: u64) {
        self.0.set(self.0.get() + bytes);
    }
}

struct Packed<'a, R> {
    file: R,
    credit: &'a Credit,
}

impl<R: Read> Read for Packed<'_, R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.file.read(bytes).inspect(|&length| self.credit.add(length as u64 * SLACK_RATIO))
    }
}

impl<R: Seek> Seek for Packed<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

/// The text of a log.
pub struct Unpacked<'a> {
    text: &'a mut dyn Read,
    length: u64,
    pub credit: &'a Credit,
}

impl Read for Unpacked<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.length > self.credit.0.get() {
            return Err(io::Error::other(format!(
                "it expands more than {SLACK_RATIO} times, to over {} MiB of text that is not calls or does not add \
                 up; if it is a real log, unpack it first",
                SLACK_BYTES >> 20
            )));
        }
        self.text.read(bytes).inspect(|&length| self.length += length as u64)
    }
}

/// Tells the compression from the first bytes, never from a name.
pub fn unpack<T>(file: impl Read + Seek, read: impl FnOnce(Unpacked<'_>) -> Result<T, Error>) -> Result<T, Error> {
    let credit = &Credit(Cell::new(SLACK_BYTES));
    let read = |text: &mut dyn Read| read(Unpacked { text, length: 0, credit });
    let (mut log, mut magic) = (Packed { file, credit }, Vec::new());
    log.by_ref().take(4).read_to_end(&mut magic)?;
    match Packing::of(&magic) {
        Some(Packing::Zip) => {
            let mut archive = zip::ZipArchive::new(log).map_err(io::Error::from)?;
            // macOS adds a file of attributes for each real one.
            let mut names = archive.file_names().filter(|name| !name.ends_with('/') && !name.starts_with("__MACOSX/"));
            let (Some(name), None) = (names.next().map(str::to_owned), names.next()) else {
                return Err(Error::Log("the archive must hold exactly one file; unpack it, and import each log"));
            };
            drop(names);
            read(&mut archive.by_name(&name).map_err(io::Error::from)?)
        }
        Some(Packing::Gzip) => read(&mut flate2::read::MultiGzDecoder::new(magic.chain(log))),
        Some(Packing::Zstd) => read(&mut zstd::Decoder::new(magic.chain(log))?),
        None => read(&mut magic.chain(log)),
    }
}

pub enum Packing {
    Zip,
    Gzip,
    Zstd,
}

impl Packing {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [b'P', b'K', 3 | 5, _, ..] => Some(Packing::Zip),
            [0x1f, 0x8b, ..] => Some(Packing::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Packing::Zstd),
            _ => None,
        }
    }
}
