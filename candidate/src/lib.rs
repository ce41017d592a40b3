//! What is under test: a registered name, a manifest or a shared library, with what it promises and how it is called.

mod any_case;
mod api;
mod audit;
mod binding;
pub mod blocks;
mod cache;
mod call_sites;
pub mod calls;
mod candidate;
mod collectors;
mod contract;
pub mod detector;
mod discovery;
mod error;
mod function;
mod interface;
mod locate;
mod manifest;
mod path_or_table;
mod promises;
pub mod registry;
mod resolve;
mod sources;
pub mod toolchain;

pub use api::{Api, Strategy};
pub use audit::Audit;
pub use binding::Binding;
pub use call_sites::call_sites;
pub use candidate::{Candidate, Driver};
pub use contract::{Contract, ReallocZero};
pub use detector::{Detector, Tool};
pub use error::Error;
pub use function::{Arg, Does, Function, MOST_ARGS, Returns, Value, c_string};
pub use interface::{Interface, Request, Role};
pub use promises::{Feature, Promises};
pub use sources::{Editable, OUT, Project, Sources, Variant};
