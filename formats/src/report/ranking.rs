//! The few episodes with the least or the greatest of some figure, among any number of them.

pub(super) const MOST_RANKED: usize = 3;

pub(super) struct Ranking {
    /// -1 if the greatest comes first.
    sign: f64,
    /// Each figure, times the sign, with its episode's id. Of equals, the lower id comes first.
    leaders: Vec<(f64, u64)>,
    /// How many others equal the last leader.
    ties: u64,
}

impl Ranking {
    pub fn of_least() -> Self {
        Self { sign: 1.0, leaders: Vec::new(), ties: 0 }
    }

    pub fn of_greatest() -> Self {
        Self { sign: -1.0, ..Self::of_least() }
    }

    /// `figure` is not NaN.
    pub fn push(&mut self, id: u64, figure: f64) {
        let entry = (self.sign * figure, id);
        if self.leaders.get(MOST_RANKED - 1).is_some_and(|last| entry.0 > last.0) {
            return;
        }
        self.leaders.insert(self.leaders.partition_point(|leader| *leader < entry), entry);
        if let [.., last, displaced] = self.leaders[..]
            && self.leaders.len() > MOST_RANKED
        {
            self.ties = if displaced.0 == last.0 { self.ties + 1 } else { 0 };
            self.leaders.pop();
        }
    }

    pub fn first(&self) -> Option<u64> {
        self.leaders.first().map(|leader| leader.1)
    }

    pub fn has(&self, id: u64) -> bool {
        self.leaders.iter().any(|leader| leader.1 == id)
    }

    /// The ids of at most `most`, and how many others equal the last of them. Only those that
    /// equal the first, or come before the figure `usual`, are taken.
    pub fn top(&self, most: usize, usual: f64) -> (Vec<u64>, u64) {
        let stands_out =
            |leader: &&(f64, u64)| leader.0 == self.leaders[0].0 || leader.0 < self.sign * usual;
        let count = self.leaders.iter().take(most).take_while(stands_out).count();
        let (taken, rest) = self.leaders.split_at(count);
        let is_tied = |leader: &&(f64, u64)| taken.last().is_some_and(|last| last.0 == leader.0);
        let unkept = self.leaders.last().filter(is_tied).map_or(0, |_| self.ties);
        let ties = rest.iter().filter(is_tied).count() as u64 + unkept;
        (taken.iter().map(|leader| leader.1).collect(), ties)
    }
}
