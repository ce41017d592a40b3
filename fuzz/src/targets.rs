//! The bodies of the targets for cargo-fuzz and cargo-afl. Each panics where the lab is wrong.

use std::sync::LazyLock;

use lma_replayer::{Candidate, Contract, Replayer, Status};
use lmatrace::import::{self, Format};
use lmatrace::{Form, Header, Op, Origin, Pattern, Profile, Reader, Trace};
use strum::IntoEnumIterator;

use crate::generate::{Generator, Scope};
use crate::recipe::Recipe;
use crate::session::default_options;
use crate::size_classes::SizeClasses;

/// Enough to cross the end of a chunk, and few enough that a small input cannot take all memory.
const MOST_EVENTS: usize = 600_000;

/// Whatever a reader accepts must come back the same from both forms.
fn round_trip(bytes: &[u8]) {
    let Ok(mut reader) = Reader::of_bytes(bytes) else { return };
    let header = reader.header().clone();
    let events = reader.events().take(MOST_EVENTS).map_while(Result::ok).map(|checked| checked.event).collect();
    let text = Trace { header, events }.to_bytes(Form::Text);
    let binary = Trace::from_bytes(&text).expect("written text reads back").to_bytes(Form::Binary);
    assert!(Trace::from_bytes(&binary).expect("written chunks read back").to_bytes(Form::Text) == text);
}

/// Takes the bytes as a file, and also as the columns of a chunk, since no mutation gets past a checksum.
pub fn binary_reader(bytes: &[u8]) {
    round_trip(bytes);
    let columns = || bytes.split(|&byte| byte == 0xfe);
    for profile in [Profile::Misuse, Profile::Collector] {
        let header = Header { profile, ..Header::new(Origin::Generated) };
        round_trip(&lmatrace::binary::from_columns(&header, columns()));
    }
}

pub fn text_reader(bytes: &[u8]) {
    round_trip(bytes);
    round_trip(&[b"LMA-TRACE/1\n", bytes].concat());
}

/// Whatever an importer accepts becomes a valid trace.
pub fn importers(bytes: &[u8]) {
    for format in [None].into_iter().chain(Format::iter().map(Some)) {
        let mut trace = Vec::new();
        if import::import(std::io::Cursor::new(bytes), format, &mut trace, Form::Binary).is_ok() {
            Reader::new(&trace[..]).and_then(Reader::finish).expect("an imported trace is valid");
        }
    }
}

fn generate(bytes: &[u8], contract: &Contract) -> Trace {
    let scope = Scope { threads: true, faults: false, controlled: false };
    Generator {
        without: Vec::new(),
        contract: contract.clone(),
        functions: Default::default(),
        size_classes: SizeClasses::default(),
        scope,
        splices: Vec::new(),
    }
    .generate(&Recipe::decode(bytes))
}

/// Every recipe gives a valid trace.
pub fn valid_sequences(bytes: &[u8]) {
    let trace = generate(bytes, &Contract::default());
    assert!(Trace::from_bytes(&trace.to_bytes(Form::Binary)).expect("a generated trace is valid") == trace);
}

/// Contents of every pattern survive on the allocator that `LMA_LAB_ALLOCATOR` names, or else on glibc.
pub fn contents(bytes: &[u8]) {
    static REPLAYER: LazyLock<Replayer> = LazyLock::new(|| {
        let name = std::env::var("LMA_LAB_ALLOCATOR").unwrap_or_else(|_| "glibc".into());
        Replayer::new(Candidate::resolve(&name).expect("a candidate"), default_options())
    });
    let mut trace = generate(bytes, &REPLAYER.candidate().contract);
    let mut patterns = bytes.iter().cycle().map(|byte| Pattern::from_repr(byte % 8));
    let with_write = |event: lmatrace::Event| {
        let write = event.op.object().filter(|_| event.op.creates()).zip(patterns.next().flatten());
        let write =
            write.map(|(object, pattern)| lmatrace::Event::new(event.thread, Op::Write { object, pattern, seed: 1 }));
        [event].into_iter().chain(write)
    };
    trace.events = trace.events.into_iter().flat_map(with_write).collect();
    trace.repair();
    let verdict = REPLAYER.replay(&trace).expect("a repaired trace is valid");
    assert!(verdict.finding.is_none() && verdict.status != Status::InfraError, "{verdict:#?}");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    fn seeds() -> Vec<Vec<u8>> {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let files = ["targets/seeds", "../lmatrace/tests/golden"].map(|folder| root.join(folder).read_dir().unwrap());
        let mut seeds: Vec<_> =
            files.into_iter().flatten().map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
        seeds.sort();
        seeds
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_target_holds_on_random_bytes(bytes in prop::collection::vec(prop_oneof![0..34u8, Just(0xfe), any::<u8>()], 0..100)) {
            for target in [super::binary_reader, super::text_reader, super::importers, super::valid_sequences, super::contents] {
                target(&bytes);
            }
        }

        #[test]
        fn every_parser_holds_on_mutated_files(edits in prop::collection::vec((any::<Index>(), 0..3usize, any::<Option<u8>>()), 1..4)) {
            for mut bytes in seeds() {
                for (place, removed, inserted) in &edits {
                    let start = place.index(bytes.len() - removed);
                    bytes.splice(start..start + removed, *inserted);
                }
                [super::binary_reader, super::text_reader, super::importers].iter().for_each(|target| target(&bytes));
            }
        }
    }
}
