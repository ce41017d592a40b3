//! What a C or C++ library offers: the functions that the lab knows, and guesses at the others.

use std::path::Path;

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};
use lma_sys::{Symbols, elf};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use super::functions::{Guess, guess};
use crate::{Api, Does, Error, survey};

#[derive(Default)]
pub struct Offer {
    pub prefix: String,
    pub recognised: Vec<String>,
    pub guesses: Vec<Guess>,
    /// Without the guesses, the lab could not call it.
    pub needs_guesses: bool,
    pub others: Vec<String>,
    pub lacks_locks: bool,
}

impl Offer {
    /// Also says whether it looks like an allocator.
    pub fn of(library: &Path) -> Result<(Self, bool), Error> {
        let found = survey(library)?;
        let bytes = std::fs::read(library).map_err(|cause| Error::in_file(library, cause))?;
        let file = object::File::parse(&bytes[..]).map_err(|cause| Error::in_file(library, cause))?;
        let symbols = Symbols::parse(&bytes, library, true);
        let prototype = |name: &str| {
            let symbol = file.dynamic_symbols().find(|symbol| symbol.name() == Ok(name))?;
            symbols.as_ref()?.prototype(symbol.address())
        };
        // `pool_malloc(pool, size)` only has the name of C's function.
        let is_unlike_c =
            |name| prototype(&format!("{}{name}", found.prefix)).is_some_and(|it| it.parameters.len() != 1);
        let needs_guesses =
            found.api.is_none_or(|api| api == Api::Malloc && ["malloc", "free"].into_iter().any(is_unlike_c));
        let mut offer = match needs_guesses {
            true => Self { others: [found.recognised, found.undescribed].concat(), ..Self::default() },
            false => Self {
                prefix: found.prefix,
                recognised: found.recognised,
                others: found.undescribed,
                ..Self::default()
            },
        };
        offer.others.sort();
        for guess in offer.others.iter().filter_map(|name| guess(name, &prototype(name)?)) {
            if guess.does != Does::Init || offer.guesses.iter().all(|earlier| earlier.does != Does::Init) {
                offer.guesses.push(guess);
            }
        }
        let is_allocator = !needs_guesses || offer.guesses.iter().any(|guess| guess.does == Does::Alloc);
        offer.needs_guesses = needs_guesses && is_allocator;
        offer.others.retain(|name| !offer.needs_guesses || offer.guesses.iter().all(|guess| guess.name != *name));
        offer.lacks_locks = lacks_locks(library, &file);
        Ok((offer, is_allocator))
    }
}

/// Whether it has no atomic instruction, no data for each thread, and no call of anything that may have either.
fn lacks_locks(library: &Path, file: &object::File<'_>) -> bool {
    let may_lock = |name: &str| {
        ["pthread_", "mtx_", "sem_", "__atomic_", "_Z", "omp_"].iter().any(|start| name.starts_with(start))
            || ["alloc", "memalign", "syscall", "dlsym"].iter().any(|end| name.ends_with(end))
    };
    let is_atomic = |it: iced_x86::Instruction| {
        it.has_lock_prefix() || it.mnemonic() == Mnemonic::Xchg && it.op_kinds().any(|kind| kind == OpKind::Memory)
    };
    let shows_threads = |section: object::Section<'_, '_>| match section.kind() {
        SectionKind::Text => {
            Decoder::new(64, section.data().unwrap_or_default(), DecoderOptions::NONE).into_iter().any(is_atomic)
        }
        kind => matches!(kind, SectionKind::Tls | SectionKind::UninitializedTls),
    };
    elf::imports(library, may_lock).iter().all(|import| import.is_defined) && !file.sections().any(shows_threads)
}
