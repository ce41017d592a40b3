//! LMA-TRACE/1: what a program asked of its allocator, with logical threads and objects in place of addresses.
//!
//! [`Reader`] and [`Writer`] stream either form of a file; [`Trace`] holds a short one in memory. Whatever is read
//! passes through the [`Validator`]. `docs/format.md` is the specification.
//!
//! Time, resident memory and call sites are [`Mark`]s between the events. Code that only reads events never sees them.

pub mod addresses;
pub mod binary;
mod budget;
mod call;
mod checked_writer;
mod choices;
mod edit;
mod error;
mod event;
pub mod graph;
mod header;
mod id;
pub mod import;
mod label;
pub mod limits;
mod lines;
mod mark;
mod name;
mod output;
mod preemption;
mod reader;
mod sites;
mod slice;
mod spool;
mod streams;
mod summary;
pub mod text;
mod trace;
mod validate;
mod writer;

pub use budget::{Exceeded, Resource, physical_memory};
pub use call::{Call, Verb};
pub use choices::*;
pub use error::{Error, Place, Violation};
pub use event::*;
pub use header::*;
pub use id::*;
pub use label::Label;
pub use mark::{Mark, Resident, StackFrame};
pub use name::Name;
pub use output::Output;
pub use preemption::{At, Location, Point};
pub use reader::Reader;
pub use sites::SiteTable;
pub use slice::Slice;
pub use spool::{Spool, Spooled};
pub use streams::SideStreams;
pub use summary::{Gap, ProcessSummary, Summary};
pub use trace::Trace;
pub use validate::{Checked, Validator};
pub use writer::{Form, Writer};
