//! Writes a trace's figures in the formats of other tools.

mod folded;
mod perfetto;
mod pprof;
mod table;

use std::io::{self, Write};

use lmatrace::{Error, Reader, Summary};

use crate::by_site::BySite;
pub use folded::Weight;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Format {
    Pprof,
    Folded,
    Perfetto,
    Csv,
}

/// A trace that has been read to its end, for one format.
pub struct Export {
    format: Format,
    by_site: BySite,
    counters: perfetto::Counters,
}

impl Export {
    pub fn read(trace: Reader<'_>, format: Format) -> Result<Self, Error> {
        let mut counters = perfetto::Counters::default();
        let by_site =
            if format == Format::Perfetto { BySite::read(trace, &mut counters) } else { BySite::read(trace, &mut ()) }?;
        Ok(Self { format, by_site, counters })
    }

    pub fn summary(&self) -> &Summary {
        &self.by_site.summary
    }

    /// Only folded stacks have to choose a `weight`.
    pub fn write(self, weight: Weight, out: impl Write) -> io::Result<()> {
        match self.format {
            Format::Pprof => pprof::write(&self.by_site, out),
            Format::Folded => folded::write(&self.by_site, weight, out),
            Format::Perfetto => self.counters.write(&self.by_site, out),
            Format::Csv => table::write(&self.by_site, out),
        }
    }
}
