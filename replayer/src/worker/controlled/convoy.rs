//! Brings two threads into the same stretch of code, which shows a lock or a check that does not keep them apart.

use lmatrace::ThreadId;

#[derive(Clone, Copy, Default)]
pub enum Convoy {
    #[default]
    Idle,
    /// The leader is stopped before this site.
    Led { leader: ThreadId, site: u32 },
    /// Another thread has overtaken it there.
    Overtaken { leader: ThreadId, follower: ThreadId, points_left: u32 },
}

impl Convoy {
    /// Says whether the thread is to stop here. `lead` is how far one that overtakes may get.
    pub fn pass(
        &mut self,
        thread: ThreadId,
        here: u32,
        may_start: impl FnOnce() -> bool,
        lead: impl FnOnce() -> u32,
    ) -> bool {
        use Convoy::*;
        let stops;
        (*self, stops) = match *self {
            Idle if may_start() => (Led { leader: thread, site: here }, true),
            Led { leader, .. } | Overtaken { leader, .. } if leader == thread => (Idle, false),
            Led { leader, site } if site == here => {
                (Overtaken { leader, follower: thread, points_left: lead() }, false)
            }
            Overtaken { follower, points_left: 0, .. } if follower == thread => (Idle, true),
            Overtaken { leader, follower, points_left } if follower == thread => {
                (Overtaken { leader, follower, points_left: points_left - 1 }, false)
            }
            unchanged => (unchanged, false),
        };
        stops
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_thread_stops_just_past_the_first() {
        let mut convoy = Convoy::default();
        let points = [(1, 6), (1, 7), (2, 6), (2, 7), (3, 8), (2, 8), (2, 9), (1, 8)];
        let stops = points.into_iter().filter(|&(thread, site)| convoy.pass(thread, site, || site == 7, || 1));
        assert_eq!(stops.collect::<Vec<_>>(), [(1, 7), (2, 9)]);
    }
}
