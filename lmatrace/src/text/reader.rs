use std::collections::VecDeque;
use std::io::Read;

use percent_encoding::percent_decode_str;

use super::words::value;
use super::{LAST_WORD, SIGNATURE, parse};
use crate::lines::Lines;
use crate::*;

pub struct Reader<R> {
    lines: Lines<R>,
    /// The current line without its comment and outer spaces. Empty at the end of the file.
    text: String,
    /// Whether the current line ends in a line break. If not, the rest of it may be missing.
    is_whole: bool,
    /// Whether the current line was looked at and put back.
    is_unread: bool,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<(Self, Header), Error> {
        let lines = Lines::new(input, limits::TEXT_LINE_BYTES)?;
        let mut reader = Self { lines, text: String::new(), is_whole: true, is_unread: false };
        let foreign = Error::Foreign("it starts with neither the binary signature nor a line LMA-TRACE/1");
        match reader.advance() {
            Err(Error::Malformed { .. }) => return Err(foreign),
            other => other?,
        }
        match reader.text.to_ascii_uppercase().strip_prefix(SIGNATURE).and_then(|version| version.parse().ok()) {
            Some(FORMAT_VERSION) => {}
            None | Some(0) => return Err(foreign),
            Some(version) => return Err(Error::Newer(format!("{SIGNATURE}{version}"))),
        }
        let header = reader.header()?;
        Ok((reader, header))
    }

    pub fn line(&self) -> u64 {
        self.lines.number
    }

    fn malformed(&self, cause: impl Into<String>) -> Error {
        Place::Line(self.line()).malformed(cause)
    }

    /// Moves to the next line that is more than a comment.
    fn advance(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.is_unread) {
            return Ok(());
        }
        self.text.clear();
        while self.text.is_empty()
            && let Some(line) = self.lines.next()?
        {
            self.is_whole = line.is_terminated;
            let line = String::from_utf8_lossy(line.text);
            let said = line.split('#').next().unwrap_or_default();
            self.text.push_str(said.trim_start_matches('\u{feff}').trim());
        }
        Ok(())
    }

    /// The first word of the line in lower case, and the rest.
    fn keyword(&self) -> (String, &str) {
        let (word, rest) = self.text.split_once(char::is_whitespace).unwrap_or((&self.text, ""));
        (word.to_ascii_lowercase(), rest.trim_start())
    }

    fn header(&mut self) -> Result<Header, Error> {
        let mut header = Header::new(Origin::Generated);
        let mut seen = Vec::new();
        loop {
            self.advance()?;
            let (key, text) = self.keyword();
            let mut payload = PAYLOAD_VERSION;
            let outcome = match key.as_str() {
                "env" => header.read_variable(&percent_decode_str(text).decode_utf8_lossy()),
                _ if seen.contains(&key) => Err(format!("{key} is set twice")),
                "origin" => value(&key, text).map(|origin| header.origin = origin),
                "profile" => value(&key, text).map(|profile| header.profile = profile),
                "concurrency" => value(&key, text).map(|model| header.concurrency = model),
                "seed" => value(&key, text).map(|seed| header.seed = seed),
                "quota" => value(&key, text).map(|quota| header.quota = Some(quota)),
                "payload" => value(&key, text).map(|version| payload = version),
                _ => {
                    self.is_unread = true;
                    return Ok(header);
                }
            };
            outcome.map_err(|cause| self.malformed(cause))?;
            if payload != PAYLOAD_VERSION {
                return Err(Error::Newer(format!("payload version {payload}")));
            }
            seen.push(key);
        }
    }

    /// Puts the next line into `batch` and `marks`, or says how the trace ends.
    pub fn read(
        &mut self,
        batch: &mut Vec<Event>,
        marks: &mut VecDeque<(usize, Mark)>,
    ) -> Result<Option<Ending>, Error> {
        self.advance()?;
        let ending = match self.keyword() {
            (word, "") if word == LAST_WORD => Ending::Complete,
            (word, text) if word == LAST_WORD => value("ending", text).map_err(|cause| self.malformed(cause))?,
            _ if self.text.is_empty() || !self.is_whole => return Ok(Some(Ending::CutShort)),
            _ => {
                let (mark, event) = parse::line(&self.text).map_err(|cause| self.malformed(cause))?;
                marks.extend(mark.map(|mark| (0, mark)));
                batch.extend(event);
                return Ok(None);
            }
        };
        self.advance()?;
        if self.text.is_empty() {
            Ok(Some(ending))
        } else {
            Err(self.malformed(format!("nothing may follow {LAST_WORD}")))
        }
    }
}
