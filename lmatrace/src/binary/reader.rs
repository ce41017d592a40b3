use std::io::Read;

use super::columns::code;
use super::decode::{Decoder, Fault};
use super::{MAGIC, START_BYTES, frame};
use crate::{Ending, Error, Event, FORMAT_VERSION, Header, Place};

/// Few enough to stay in the processor's cache until they are validated.
const BATCH_EVENTS: usize = 512;

pub struct Reader<R> {
    input: R,
    offset: u64,
    chunk_place: Place,
    events: u64,
    body: Vec<u8>,
    decompressor: zstd::bulk::Decompressor<'static>,
    decoder: Decoder,
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> Result<(Self, Header), Error> {
        let cut_short = || Place::Byte(0).malformed("the file is cut short inside its envelope");
        let mut body = Vec::new();
        if !frame::read_exactly(&mut input, START_BYTES, &mut body)? {
            return Err(cut_short());
        }
        let Some(version) = body.strip_prefix(&MAGIC) else {
            return Err(Place::Byte(4).malformed("the signature is altered; was the file copied as text?"));
        };
        match u32::from_le_bytes(version.try_into().expect("four bytes were read")) {
            FORMAT_VERSION => {}
            0 => return Err(Place::Byte(MAGIC.len() as u64).malformed("the version is 0")),
            version => return Err(Error::Newer(format!("LMA-TRACE/{version}"))),
        }
        let mut offset = body.len() as u64;
        let place = Place::Byte(offset);
        let header = match frame::read(&mut input, &mut offset, 0, &mut body)? {
            Some(frame::ENVELOPE) => frame::header(&body, place)?,
            Some(_) => return Err(place.malformed("the envelope is missing")),
            None => return Err(cut_short()),
        };
        let (decompressor, decoder) = (zstd::bulk::Decompressor::new()?, Decoder::default());
        Ok((Self { input, offset, chunk_place: place, events: 0, body, decompressor, decoder }, header))
    }

    /// Puts the next few events into the empty `batch`, or says how the trace ends.
    pub fn read(&mut self, batch: &mut Vec<Event>) -> Result<Option<Ending>, Error> {
        if self.decoder.is_exhausted() {
            self.chunk_place = Place::Byte(self.offset);
            match frame::read(&mut self.input, &mut self.offset, self.events, &mut self.body)? {
                None => return Ok(Some(Ending::CutShort)),
                Some(frame::END) => return self.end().map(Some),
                Some(frame::CHUNK) => {
                    self.unpack().ok_or_else(|| self.chunk_place.malformed("a chunk's columns do not unpack"))?
                }
                Some(kind) => return Err(self.chunk_place.malformed(format!("unknown kind of frame {kind}"))),
            }
        }
        let outcome = self.decoder.decode(batch, BATCH_EVENTS);
        self.events += batch.len() as u64;
        let number = self.events + 1;
        match outcome {
            Ok(()) => Ok(None),
            Err(Fault::Opcode(code)) if let Some(kind) = code::reserved_for(code) => {
                Err(Error::Newer(format!("event {number}, {kind},")))
            }
            Err(fault) => Err(self.chunk_place.malformed(format!("event {number}: {fault}"))),
        }
    }

    fn unpack(&mut self) -> Option<()> {
        let mut rest = &self.body[..];
        for column in &mut self.decoder.columns {
            frame::unpack_column(&mut rest, &mut self.decompressor, column)?;
        }
        self.decoder.rewind();
        rest.is_empty().then_some(())
    }

    fn end(&mut self) -> Result<Ending, Error> {
        let ending = if let [code] = self.body[..] { Ending::from_repr(code) } else { None };
        if frame::read_exactly(&mut self.input, 1, &mut self.body)? {
            return Err(Place::Byte(self.offset).malformed("there are bytes after the end of the trace"));
        }
        ending.ok_or_else(|| self.chunk_place.malformed("the end mark is of an unknown kind"))
    }
}
