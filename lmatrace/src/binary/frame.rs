//! Checksummed frames and their fixed-width fields. The only user of bincode.

use std::io::{self, Read, Write};

use bincode::{Decode, Encode};

use super::columns::MAX_COLUMN_BYTES;
use crate::*;

/// Above any chunk that keeps to the limits on its columns.
const MAX_BODY_BYTES: u32 = 1 << 25;
pub const HEAD_BYTES: usize = 21;

pub const ENVELOPE: u8 = 1;
pub const CHUNK: u8 = 2;
pub const END: u8 = 3;
pub const MARKS: u8 = 4;

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_little_endian().with_fixed_int_encoding().with_limit::<1024>()
}

fn encode(value: impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, config()).expect("plain integers always encode")
}

fn decode<T: Decode<()>>(bytes: &[u8]) -> Option<T> {
    bincode::decode_from_slice(bytes, config()).ok().filter(|&(_, used)| used == bytes.len()).map(|(value, _)| value)
}

#[derive(Encode, Decode)]
struct Head {
    kind: u8,
    /// Shows a chunk that is missing, repeated or out of order.
    events_before: u64,
    length: u32,
    body_crc: u32,
}

pub struct Frame {
    pub kind: u8,
    pub events_before: u64,
    pub body: Vec<u8>,
}

#[derive(Encode, Decode)]
struct Envelope {
    origin: u8,
    concurrency: u8,
    profile: u8,
    payload_version: u32,
    seed: u64,
    /// `u64::MAX` for none.
    quota: u64,
}

/// The length of an [`Envelope`]. The header's variables follow it.
const ENVELOPE_BYTES: usize = 23;

pub fn envelope(header: &Header) -> Vec<u8> {
    let mut body = encode(Envelope {
        origin: header.origin as u8,
        concurrency: header.concurrency as u8,
        profile: header.profile as u8,
        payload_version: PAYLOAD_VERSION,
        seed: header.seed,
        quota: header.quota.unwrap_or(u64::MAX),
    });
    body.extend(header.env.iter().flat_map(|(name, value)| format!("{name}={value}\0").into_bytes()));
    body
}

pub fn header(body: &[u8], place: Place) -> Result<Header, Error> {
    let (fields, variables) = body.split_at(body.len().min(ENVELOPE_BYTES));
    let envelope: Envelope = decode(fields).ok_or_else(|| place.malformed("the envelope has the wrong length"))?;
    let newer = |field: &str, value: u32| Error::Newer(format!("{field} {value}"));
    if envelope.payload_version != PAYLOAD_VERSION {
        return Err(newer("payload version", envelope.payload_version));
    }
    let mut header = Header {
        origin: Origin::from_repr(envelope.origin).ok_or_else(|| newer("origin", envelope.origin.into()))?,
        seed: envelope.seed,
        concurrency: Concurrency::from_repr(envelope.concurrency)
            .ok_or_else(|| newer("concurrency model", envelope.concurrency.into()))?,
        quota: Some(envelope.quota).filter(|&quota| quota != u64::MAX),
        profile: Profile::from_repr(envelope.profile).ok_or_else(|| newer("profile", envelope.profile.into()))?,
        env: Default::default(),
    };
    for setting in variables.split_inclusive(|&byte| byte == 0) {
        let text = setting.strip_suffix(&[0]).and_then(|setting| str::from_utf8(setting).ok());
        let text = text.ok_or_else(|| place.malformed("the envelope ends in something that is no variable"))?;
        header.read_variable(text).map_err(|cause| place.malformed(cause))?;
    }
    Ok(header)
}

/// Returns the number of bytes written.
pub fn write(out: &mut impl Write, kind: u8, events_before: u64, body: &[u8]) -> io::Result<u64> {
    let mut frame = encode(Head { kind, events_before, length: body.len() as u32, body_crc: crc32fast::hash(body) });
    // The head has a checksum of its own, or a damaged length would look like a file cut short.
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame.extend(body);
    out.write_all(&frame)?;
    Ok(frame.len() as u64)
}

/// `None` if the file ends first. An error names `offset`, where the frame starts, and the `events` before it.
pub fn read(input: &mut impl Read, offset: u64, events: u64) -> Result<Option<Frame>, Error> {
    let place = Place::Byte(offset);
    let Some(head) = read_exactly(input, HEAD_BYTES)? else { return Ok(None) };
    let (fields, crc) = head.split_at(HEAD_BYTES - 4);
    let Head { kind, events_before, length, body_crc } = decode(fields)
        .filter(|_| crc32fast::hash(fields).to_le_bytes() == crc)
        .ok_or_else(|| place.malformed(format!("wrong checksum in the frame head after event {events}")))?;
    if length > MAX_BODY_BYTES {
        return Err(place.malformed(format!("a frame of {length} bytes is past the limit of {MAX_BODY_BYTES}")));
    }
    match read_exactly(input, length as usize)? {
        Some(body) if crc32fast::hash(&body) != body_crc => {
            Err(place.malformed(format!("wrong checksum in the frame after event {events}")))
        }
        body => Ok(body.map(|body| Frame { kind, events_before, body })),
    }
}

/// The body of a chunk or of a frame of marks.
pub fn pack_columns(columns: &[Vec<u8>], zstd: &mut zstd::bulk::Compressor<'_>) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    for column in columns {
        let packed = if column.is_empty() { Vec::new() } else { zstd.compress(column)? };
        body.extend((column.len() as u32).to_le_bytes());
        body.extend((packed.len() as u32).to_le_bytes());
        body.extend(packed);
    }
    Ok(body)
}

pub fn unpack_columns(mut body: &[u8], zstd: &mut zstd::bulk::Decompressor<'_>, columns: &mut [Vec<u8>]) -> Option<()> {
    columns.iter_mut().try_for_each(|column| unpack_column(&mut body, zstd, column))?;
    body.is_empty().then_some(())
}

/// Takes the next column off the `rest` of a chunk's body.
pub fn unpack_column(rest: &mut &[u8], zstd: &mut zstd::bulk::Decompressor<'_>, column: &mut Vec<u8>) -> Option<()> {
    let mut take_length = || Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
    let (length, packed_length) = (take_length().filter(|&length| length <= MAX_COLUMN_BYTES)?, take_length()?);
    column.resize(length, 0);
    (zstd.decompress_to_buffer(rest.split_off(..packed_length)?, &mut column[..]).ok()? == length).then_some(())
}

/// `None` if the input ends first.
pub fn read_exactly(input: &mut impl Read, length: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(length.min(MAX_COLUMN_BYTES));
    Ok((input.take(length as u64).read_to_end(&mut bytes)? == length).then_some(bytes))
}
