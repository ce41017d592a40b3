//! Both forms of a file: pinned bytes, round trips, and files that are damaged or saved carelessly.

use lmatrace::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const BINARY: &[u8] = include_bytes!("golden/v1.lmat");
const TEXT: &str = include_str!("golden/v1.txt");

fn read(bytes: &[u8]) -> Result<(Trace, Summary), Error> {
    Trace::read(Reader::new(bytes)?)
}

fn golden() -> Trace {
    Trace::from_bytes(TEXT.as_bytes()).unwrap()
}

fn error(bytes: impl AsRef<[u8]>) -> String {
    read(bytes.as_ref()).unwrap_err().to_string()
}

/// The golden events in a chunk each, and the offset at which each frame ends.
fn chunked() -> (Vec<u8>, Vec<usize>) {
    let mut writer = binary::Writer::new(Vec::new(), &golden().header).unwrap();
    let mut ends = vec![writer.get_mut().len()];
    for event in &golden().events {
        writer.push(event).unwrap();
        writer.flush().unwrap();
        ends.push(writer.get_mut().len());
    }
    (writer.finish(Ending::Complete).unwrap(), ends)
}

#[test]
fn the_golden_files_pin_both_forms() {
    let (trace, summary) = read(BINARY).unwrap();
    assert_eq!(str::from_utf8(&trace.to_bytes(Form::Text)).unwrap(), TEXT);
    assert_eq!(golden().to_bytes(Form::Binary), BINARY);

    let parent = &summary.processes[0];
    assert_eq!((summary.calls, parent.calls, parent.failed_calls, parent.threads), (21, 19, 3, 2));
    assert_eq!((parent.peak_live_bytes, parent.live_bytes_at_end), (78_273, 77_886));
    assert_eq!(summary.processes[1].first_misuse, Some(Misuse::DoubleFree));
    assert!(!summary.complete, "it has a gap");
}

#[test]
fn a_binary_file_cut_anywhere_reads_up_to_its_last_whole_chunk() {
    let (bytes, ends) = chunked();
    for length in 1..ends[0] {
        assert!(error(&bytes[..length]).contains("cut short"));
    }
    for length in ends[0]..bytes.len() {
        let (trace, summary) = read(&bytes[..length]).unwrap();
        let whole = ends.iter().filter(|&&end| end <= length).count() - 1;
        assert_eq!((summary.ending, &trace.events[..]), (Ending::CutShort, &golden().events[..whole]));
    }
}

#[test]
fn a_text_file_cut_anywhere_invents_no_event() {
    for length in TEXT.find("p0 begin").unwrap()..TEXT.rfind("finish").unwrap() + "finis".len() {
        let (trace, summary) = read(&TEXT.as_bytes()[..length]).unwrap();
        assert_eq!(summary.ending, Ending::CutShort);
        assert!(golden().events.starts_with(&trace.events));
    }
}

#[test]
fn every_flipped_bit_is_refused() {
    for bit in 0..BINARY.len() * 8 {
        let mut bytes = BINARY.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&bytes).is_err(), "bit {bit}");
    }
}

#[test]
fn a_missing_chunk_and_trailing_bytes_are_refused_with_their_place() {
    let (bytes, ends) = chunked();
    let missing = error([&bytes[..ends[3]], &bytes[ends[4]..]].concat());
    assert_eq!(missing, format!("damaged at byte {}: a frame that belongs after event 4 follows event 3", ends[3]));
    assert!(error([BINARY, BINARY].concat()).contains(&format!("byte {}: there are bytes after", BINARY.len())));
}

#[test]
fn foreign_and_newer_files_are_named() {
    let mut newer = BINARY.to_vec();
    newer[8] = 2;
    assert!(error(newer).starts_with("LMA-TRACE/2 needs a newer"));
    assert!(error("LMA-TRACE/2\n").starts_with("LMA-TRACE/2 needs a newer"));
    assert!(error("").contains("empty"));
    assert!(error(b"\x1f\x8b\x08").contains("compressed"));
    assert!(error(b"\x89PNG\r\n\x1a\n").starts_with("not an LMA-TRACE file"));
    assert!(error(vec![0; 1 << 20]).starts_with("not an LMA-TRACE file"));
}

#[test]
fn a_schedule_by_source_locations_survives_both_forms() {
    let lines = [
        "t1 preempt function=pop line=+5 kind=compare_and_swap nth=2 events=3",
        "t1 maintain",
        "t1 preempt function=on_thread_exit line=+0 kind=unlocked",
        "t1 detach",
        "t1 resume",
    ];
    let trace = Trace::from_bytes(format!("LMA-TRACE/1\n{}\nfinish", lines.join("\n")).as_bytes()).unwrap();
    assert_eq!(trace.events.iter().map(Event::to_string).collect::<Vec<_>>(), lines);
    assert_eq!(Trace::from_bytes(&trace.to_bytes(Form::Binary)).unwrap(), trace);
}

#[test]
fn text_as_people_save_it_reads_the_same() {
    let variants = [
        TEXT.replace('\n', "\r\n"),
        TEXT.replace('\n', "\r"),
        format!("\u{feff}{TEXT}"),
        format!("# café\n\n{}", TEXT.replace('\n', " # why\n\n \t")),
        TEXT.replace(' ', "\u{a0}\t "),
        TEXT.to_uppercase().replace("SERVER", "server").replace("LDCONFIG", "ldconfig"),
        TEXT.trim_end().replace("t0 alloc", "alloc").replace("finish complete", "finish"),
    ];
    let utf16 = |order: fn(u16) -> [u8; 2]| format!("\u{feff}{TEXT}").encode_utf16().flat_map(order).collect();
    for bytes in variants.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
    {
        let (trace, summary) = read(&bytes).unwrap();
        assert_eq!((trace, summary.ending), (golden(), Ending::Complete), "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_bad_line_is_refused_with_its_number() {
    for (lines, expected) in [
        ("mallok o1", "line 2: unknown opcode \"mallok\""),
        ("alloc o1", "line 2: size=… is missing"),
        ("alloc size=1", "line 2: the object, such as o1, is missing"),
        ("alloc o1 size=1,024", "line 2: \"1,024\" is not a valid size"),
        ("alloc o1 size=1 size=2", "line 2: \"size=2\" is repeated or has no meaning in alloc"),
        ("seed 1\nseed 2", "line 3: seed is set twice"),
        ("env A=1\nenv A=2", "line 3: \"A\" is set twice"),
        ("env A", "line 2: \"A\" is not like NAME=VALUE"),
        ("env A=%00", "line 2: \"A=\\0\" is not like NAME=VALUE"),
        ("finish\nfree null", "line 3: nothing may follow finish"),
        ("\nfree null\nfree o1", "event 2 (line 4): object o1 is not live"),
    ] {
        assert_eq!(error(format!("LMA-TRACE/1\n{lines}\nfinish\n")), expected);
    }
}

fn any_event() -> impl Strategy<Value = Event> {
    let object = prop_oneof![8 => 0..12u64, 1 => any::<u64>()];
    let size = prop_oneof![8 => 0..70_000u64, 1 => any::<u64>()];
    let op = (0..16, object, size, 0..14u32).prop_map(|(kind, object, size, shift)| match kind {
        0..=2 => Op::malloc(object, size),
        3 => Op::Alloc { object, size, align: 1 << shift, via: Entry::PosixMemalign, failed: false },
        4 => Op::Calloc { object, count: shift.into(), size, failed: false },
        5 => Op::Alloc { object: 0, size, align: shift.into(), via: Entry::New, failed: true },
        6 | 7 => Op::Realloc { object, size, from_null: shift == 0, failed: shift == 1 },
        8..=10 => Op::free(object),
        11 => Op::Write { object, pattern: Pattern::OddBits, seed: size as u32 },
        12 => Op::Inherit { object, size, align: 0 },
        13 => Op::FreeBatch { object },
        14 if shift < 10 => Op::Abuse { object, kind: Abuse::from_repr(shift as u8).unwrap() },
        14 => Op::Transfer { object },
        _ if shift == 13 && size % 8 == 0 => Op::Unload,
        _ if shift == 12 => Op::Idle { millis: size as u32 },
        _ if shift == 11 => Op::Destructor { round: (size % 6) as u8 },
        _ => [Op::Attach, Op::Detach, Op::Barrier, Op::Maintain][shift as usize % 4],
    });
    (0..3u32, 0..4u32, proptest::option::weighted(0.2, 0..4u32), op).prop_map(|(process, thread, after, op)| Event {
        process,
        thread,
        after,
        op,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn repaired_traces_validate_and_survive_both_forms(events in prop::collection::vec(any_event(), 0..300)) {
        let mut trace = Trace { header: Header { profile: Profile::Misuse, ..Header::new(Origin::Generated) }, events };
        trace.header.env = [("A", ""), ("b_C", " x=1,#%é\n")].map(|(name, value)| (name.into(), value.into())).into();
        trace.repair();
        for form in [Form::Binary, Form::Text] {
            prop_assert_eq!(&Trace::from_bytes(&trace.to_bytes(form)).unwrap(), &trace);
        }
        trace.renumber();
        let before = trace.clone();
        trace.repair();
        prop_assert_eq!(trace, before);
    }
}

#[test]
fn a_trace_of_many_chunks_survives() {
    let mut trace = Trace::new(Header::new(Origin::Generated));
    for object in 1..=700_000u64 {
        trace.events.push(Event::new(0, Op::malloc(object, object % 5000)));
        // A third stay live, so that newer ids come round to their places in the table.
        trace.events.extend((object % 3 != 0).then(|| Event::new(0, Op::free(object))));
    }
    trace.events.extend((1..=700_000 / 3).map(|third| Event::new(0, Op::free(third * 3))));
    let (back, summary) = read(&trace.to_bytes(Form::Binary)).unwrap();
    assert!(back == trace);
    assert_eq!((summary.calls, summary.processes[0].live_objects_at_end), (1_400_000, 0));
}

#[test]
fn a_claim_of_too_many_events_is_refused_at_once() {
    let (mut bytes, ends) = chunked();
    let head = &mut bytes[*ends.last().unwrap()..][..21];
    head[1..9].copy_from_slice(&(limits::EVENTS + 1).to_le_bytes());
    let crc = crc32fast::hash(&head[..17]);
    head[17..].copy_from_slice(&crc.to_le_bytes());
    let refusal = Reader::of_bytes(&bytes).err().unwrap().to_string();
    assert_eq!(refusal, "by event 10000000001: more than the limit of 10000000000 events");
}

#[test]
fn a_flood_of_prefixes_is_refused() {
    let (switch, attach) = (0, 21);
    let columns: [&[u8]; 6] = [&[switch, switch, attach], &[], &[], &[], &[], &[0; 4]];
    assert!(
        error(binary::from_columns(&golden().header, columns.into_iter())).ends_with("event 1: a prefix is repeated")
    );
}
