//! Deals a trace's events out to its process images, each of which is a heap of its own.

mod allowance;

use std::io;

use foldhash::HashMap;
use lmatrace::{Checked, Error, Header, Op, ProcessId, Spool, Spooled};

pub use allowance::LONGEST_SLEEP_MICROS;
use allowance::{Account, Allowance};

/// How many processes are replayed at once. Each costs workers, descriptors and megabytes of batches.
const SEATS: usize = 16;
/// Those that find no seat wait in this many spools, each of which is then dealt like a trace.
const SPOOLS: usize = 16;

/// One pass over a trace.
pub trait Pass {
    /// What it keeps for a process.
    type Image;
    /// Why it ends early.
    type Stop;

    fn begin(&mut self, process: ProcessId) -> Self::Image;
    fn push(&mut self, image: &mut Self::Image, checked: &Checked) -> Result<(), Self::Stop>;
    /// The process is over, at the event with this number.
    fn finish(&mut self, image: &mut Self::Image, number: u64) -> Result<(), Self::Stop>;
    /// Sees the image in which `push` or `finish` stopped.
    fn abandon(&mut self, _image: &mut Self::Image, stop: Self::Stop) -> Self::Stop {
        stop
    }
}

/// Takes events until they end or the pass stops. Each process gets its own in their order.
pub fn deal<P: Pass>(
    pass: &mut P,
    header: &Header,
    events: impl Iterator<Item = Result<Checked, Error>>,
) -> Result<Option<P::Stop>, Error> {
    let mut dealer = Dealer { pass, header, allowance: Allowance::default(), waiting: Vec::new() };
    let mut stop = dealer.round(events)?;
    while stop.is_none()
        && let Some(events) = dealer.waiting.pop()
    {
        stop = dealer.round(events)?;
    }
    Ok(stop)
}

struct Dealer<'a, P> {
    pass: &'a mut P,
    header: &'a Header,
    allowance: Allowance,
    waiting: Vec<Spooled>,
}

struct Seat<Image> {
    process: ProcessId,
    image: Image,
    account: Account,
}

impl<P: Pass> Dealer<'_, P> {
    fn round(&mut self, events: impl Iterator<Item = Result<Checked, Error>>) -> Result<Option<P::Stop>, Error> {
        let (mut seats, mut overflow) = (Vec::<Seat<P::Image>>::new(), Overflow::default());
        let (mut current, mut latest) = (0, 0);
        for checked in events {
            let checked = checked?;
            let (process, op) = (checked.event.process, checked.event.op);
            if matches!(op, Op::Begin { .. } | Op::Gap { .. }) {
                continue;
            }
            if seats.get(current).is_none_or(|seat| seat.process != process) {
                current = seats.iter().position(|seat| seat.process == process).unwrap_or(seats.len());
            }
            if current == seats.len() {
                if current == SEATS || overflow.places.contains_key(&process) {
                    overflow.push(self.header, &checked).map_err(in_temporary_file)?;
                    continue;
                }
                seats.push(Seat { process, image: self.pass.begin(process), account: Account::default() });
            }
            latest = checked.number;
            if matches!(op, Op::End) {
                match self.finish(seats.swap_remove(current), latest) {
                    None => continue,
                    stop => return Ok(stop),
                }
            }
            let Seat { image, account, .. } = &mut seats[current];
            self.allowance.spend(account, &checked)?;
            if let Err(stop) = self.pass.push(image, &checked) {
                return Ok(Some(self.pass.abandon(image, stop)));
            }
        }
        for spool in overflow.spools.into_iter().rev() {
            self.waiting.push(spool.rewind()?);
        }
        seats.sort_by_key(|seat| seat.process);
        Ok(seats.into_iter().find_map(|seat| self.finish(seat, latest)))
    }

    fn finish(&mut self, mut seat: Seat<P::Image>, number: u64) -> Option<P::Stop> {
        self.allowance.close(&seat.account);
        let stop = self.pass.finish(&mut seat.image, number).err()?;
        Some(self.pass.abandon(&mut seat.image, stop))
    }
}

/// The processes that found no seat.
#[derive(Default)]
struct Overflow {
    spools: Vec<Spool>,
    /// The spool of each that has not ended.
    places: HashMap<ProcessId, usize>,
    processes: usize,
}

impl Overflow {
    fn push(&mut self, header: &Header, checked: &Checked) -> io::Result<()> {
        let place = *self.places.entry(checked.event.process).or_insert_with(|| {
            self.processes += 1;
            (self.processes - 1) % SPOOLS
        });
        if place == self.spools.len() {
            self.spools.push(Spool::new(header)?);
        }
        if matches!(checked.event.op, Op::End) {
            self.places.remove(&checked.event.process);
        }
        self.spools[place].push(checked)
    }
}

fn in_temporary_file(cause: io::Error) -> io::Error {
    io::Error::other(format!("cannot set processes aside in {}: {cause}", std::env::temp_dir().display()))
}
