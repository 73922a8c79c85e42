//! Random histories under every remover, against a plain model, on two databases: one that never
//! stops, and one that is reopened, restored and followed.

use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use replaydb::{
    Attributes, Database, ErrorKind, RecoveryOptions, Remover, RestoreOptions, Sampler,
    SamplerOptions, Selection, Step, Steps, Strategy, Table, TableOptions,
};

use super::plain::{KINDS, Kind, Plain, Row};
use crate::support::*;

const REMOVERS: [Remover; 6] = {
    use Remover::*;
    [Lifo, MinHeap, Uniform, MaxHeap, Prioritized { alpha: 0.5 }, Fifo]
};
const ORDERS: [(Strategy, Option<Remover>); 6] = [
    (Strategy::Fifo, Some(Remover::Fifo)),
    (Strategy::Lifo, Some(Remover::Lifo)),
    (Strategy::MinHeap, Some(Remover::MinHeap)),
    (Strategy::MaxHeap, Some(Remover::MaxHeap)),
    (Strategy::Uniform, None),
    (Strategy::Prioritized, None),
];

struct Opened {
    db: Database,
    table: Table,
    windows: Vec<(Kind, Sampler)>,
    orders: Vec<Sampler>,
    /// Of whole episodes: the oldest first, and at random.
    wholes: [Sampler; 2],
}

impl Opened {
    fn new(db: Database, settings: &TableOptions, is_writer: bool, is_rationed: bool) -> Self {
        let table = db.table_with("default", settings.clone()).unwrap();
        let kinds = KINDS
            .into_iter()
            .filter(|&kind| !(is_writer && is_rationed && kind == Kind::SliceByEpisode));
        let windows =
            kinds.map(|kind| (kind, table.sampler(kind.options().seed(0)).unwrap())).collect();
        let sampler = |(strategy, _)| {
            let options =
                if is_writer { SamplerOptions::named(format!("{strategy:?}")) } else { seeded() };
            table.sampler(options.strategy(strategy).seed(1)).unwrap()
        };
        let whole = |strategy| {
            let options = if is_writer {
                SamplerOptions::named(format!("whole {strategy:?}"))
            } else {
                seeded()
            };
            table.sampler(options.strategy(strategy).seed(2).whole_episodes(true)).unwrap()
        };
        let wholes = [Strategy::Fifo, Strategy::Prioritized].map(whole);
        Self { orders: ORDERS.map(sampler).into(), wholes, db, table, windows }
    }

    fn check(&self, plain: &Plain, draws: bool) {
        plain.check_stored(&everything(&self.table));
        let mut live = plain.live();
        for batch in self.table.scan(&Selection::new()).unwrap().map(Result::unwrap) {
            plain.check_values(&batch, &Vec::from_iter(live.by_ref().take(batch.len())));
        }
        assert_eq!(live.next(), None);
        let whole = plain.whole_episodes().len() as u64;
        for sampler in &self.wholes {
            assert_eq!(sampler.num_eligible().unwrap(), whole);
        }
        let mut lengths = std::collections::BTreeMap::<usize, u64>::new();
        plain.live().for_each(|at| *lengths.entry(plain.rows[at].episode).or_default() += 1);
        assert_eq!(episode_lengths(&self.table), Vec::from_iter(lengths.values().copied()));
        assert_eq!(self.table.num_episodes().unwrap(), lengths.len() as u64);
        for (info, number) in self.table.episodes().unwrap().iter().zip(lengths.keys()) {
            let first = self.table.episode(info.id, None).unwrap().ids[0];
            assert_eq!(plain.rows[plain.find(first)].episode, *number);
            let is_cut = plain.rows.iter().any(|row| row.episode == *number && row.is_cut);
            assert_eq!(info.attributes.get("n"), is_cut.then(|| (*number as u64).into()).as_ref());
        }
        for (kind, sampler) in &self.windows {
            assert_eq!(sampler.num_eligible().unwrap(), plain.eligible(*kind), "{kind:?}");
            if draws && plain.eligible(*kind) > 0 {
                plain.check_batch(*kind, &sampler.sample(24).unwrap());
            }
        }
    }
}

struct Run {
    random: StdRng,
    plain: Plain,
    remover: Remover,
    capacity: usize,
    limit: u32,
    /// For each stream, its last row, and whether that row's episode is open.
    lasts: [Option<(usize, bool)>; 3],
    clock: u64,
    both: Vec<Opened>,
}

impl Run {
    fn on_both<T: PartialEq + std::fmt::Debug>(&self, act: impl Fn(&Opened) -> T) -> T {
        let (steady, other) = (act(&self.both[0]), act(&self.both[1]));
        assert_eq!(steady, other);
        steady
    }

    fn add(&mut self, stream: u32) {
        let (at, last) = (self.plain.rows.len(), self.lasts[stream as usize]);
        let open = last.filter(|last| last.1).map(|last| &self.plain.rows[last.0]);
        self.clock += 1;
        let mut row = Row {
            observation: open.map_or(-1 - at as i64, |row| row.next),
            next: 1 + at as i64,
            state: 7,
            episode: open.map_or(at, |row| row.episode),
            terminated: self.random.random_ratio(1, 9),
            priority: self.random.random_range(0..4).min(self.random.random_range(0..9)) as f32,
            touched: self.clock,
            is_live: true,
            before: last.map(|last| last.0),
            ..Row::default()
        };
        let note = row.observation.to_string();
        let mut step = Step::new().with("observation", row.observation).with("reward", 1.0f32);
        step =
            step.with("state", row.state).with("note", &*note).with("terminated", row.terminated);
        if self.plain.gives_next {
            step = step.with("next_observation", row.next);
        }
        let step = step.stream(stream).priority(row.priority);
        row.id = self.on_both(|opened| opened.table.add(&step).unwrap());
        last.iter().for_each(|last| self.plain.rows[last.0].after = Some(at));
        self.lasts[stream as usize] = Some((at, !row.terminated));
        self.plain.rows.push(row);
        self.evict();
    }

    fn evict(&mut self) {
        while self.plain.live().count() > self.capacity {
            let left = self.on_both(|opened| opened.table.ids().unwrap());
            let gone = self.plain.live().filter(|&at| !left.contains(&self.plain.rows[at].id));
            let missing = self.plain.first(self.remover, gone);
            if !matches!(self.remover, Remover::Uniform | Remover::Prioritized { .. }) {
                assert_eq!(missing, self.plain.first(self.remover, self.plain.live()));
            }
            self.plain.rows[missing.unwrap()].is_live = false;
        }
    }

    fn resize(&mut self) {
        self.capacity = self.random.random_range(5..70);
        let (capacity, live) = (self.capacity as u64, self.plain.live().count() as u64);
        let evicted = self.on_both(|opened| opened.table.resize(Some(capacity)).unwrap());
        assert_eq!(evicted, live.saturating_sub(capacity));
        self.evict();
    }

    /// Some of the steps have gone already.
    fn remove(&mut self) {
        let recent = self.plain.rows.len().saturating_sub(5)..self.plain.rows.len();
        let mut chosen: Vec<usize> = self.plain.live().chain(recent).collect();
        chosen.retain(|_| self.random.random_ratio(1, 12));
        let ids = Vec::from_iter(chosen.iter().map(|&at| self.plain.rows[at].id));
        let live = chosen.iter().filter(|&&at| std::mem::take(&mut self.plain.rows[at].is_live));
        let live = live.count() as u64;
        assert_eq!(self.on_both(|opened| opened.table.remove(&ids).unwrap()), live);
    }

    fn remove_episode(&mut self) {
        let Some(at) = self.plain.live().choose(&mut self.random) else { return };
        let Row { id, episode, .. } = self.plain.rows[at];
        let counts = self.on_both(|Opened { table, .. }| {
            let episodes = table.locate(&[id]).unwrap().0;
            [(); 2].map(|()| table.remove_episodes(episodes.clone()).unwrap())
        });
        assert_eq!(counts, [1, 0]);
        self.plain.rows.iter_mut().for_each(|row| row.is_live &= row.episode != episode);
    }

    fn draw_whole(&mut self) {
        let (which, count) = (self.random.random_range(0..2), self.random.random_range(1..4));
        let drawn = self.on_both(|opened| opened.wholes[which].sample(count).map_err(|e| e.kind()));
        let left = |steps: &Vec<usize>| {
            let most = steps.iter().map(|&at| self.plain.rows[at].times_sampled).max().unwrap();
            if self.limit == 0 { count } else { (self.limit - most) as usize }
        };
        let all = self.plain.whole_episodes();
        let in_order = Vec::from_iter(
            all.iter().flat_map(|steps| vec![self.plain.rows[steps[0]].id; left(steps)]),
        );
        if in_order.len() < count {
            return assert_eq!(drawn.unwrap_err(), ErrorKind::NothingToSample);
        }
        let batch = drawn.unwrap();
        assert!(which > 0 || batch.ids == in_order[..count]);
        for at in self.plain.check_whole(&batch) {
            let row = &mut self.plain.rows[at];
            assert!(row.is_live, "a step has been sampled too often");
            row.times_sampled += 1;
            row.is_live = row.times_sampled != self.limit;
        }
    }

    fn end(&mut self, stream: u32, discards: bool) {
        let Some((last, true)) = self.lasts[stream as usize] else { return };
        let episode = self.plain.rows[last].episode;
        self.lasts[stream as usize] = Some((last, false));
        if discards {
            let own = self.plain.rows.iter_mut().filter(|row| row.episode == episode);
            let live = own.map(|row| u64::from(std::mem::take(&mut row.is_live))).sum::<u64>();
            return assert_eq!(
                self.on_both(|opened| opened.table.discard_episode(stream).unwrap()),
                live
            );
        }
        let attributes = Attributes::from([("n".into(), (episode as u64).into())]);
        self.on_both(|opened| opened.table.end_episode(stream, Some(&attributes)).unwrap());
        self.plain.rows[last].is_cut = true;
    }

    fn update(&mut self) {
        let recent = self.plain.rows.len().saturating_sub(5)..self.plain.rows.len();
        let mut chosen: Vec<usize> = self.plain.live().chain(recent).collect();
        chosen.retain(|_| self.random.random_ratio(1, 8));
        let ids = Vec::from_iter(chosen.iter().map(|&at| self.plain.rows[at].id));
        let priorities = Vec::from_iter(ids.iter().map(|_| self.random.random_range(0..4) as f32));
        let states = Vec::from_iter(ids.iter().map(|_| self.random.random_range(1..1000i64)));
        for (position, &at) in chosen.iter().enumerate() {
            self.clock += 1;
            let row = &mut self.plain.rows[at];
            (row.priority, row.state, row.touched) =
                (priorities[position], states[position], self.clock);
        }
        let live = chosen.iter().filter(|&&at| self.plain.rows[at].is_live).count();
        let counts = self.on_both(|Opened { table, .. }| {
            let values = Steps::new().with("state", &states);
            [
                table.update_priorities(&ids, &priorities).unwrap(),
                table.update(&ids, &values).unwrap(),
            ]
        });
        assert_eq!(counts, [live; 2]);
    }

    fn draw(&mut self) {
        let (which, count) =
            (self.random.random_range(0..ORDERS.len()), self.random.random_range(1..5));
        let drawn = self.on_both(|opened| opened.orders[which].sample(count).map_err(|e| e.kind()));
        let eligible =
            |plain: &Plain| Vec::from_iter(plain.live().filter(|&at| plain.has_next(at)));
        let left = |at: usize| {
            self.limit.wrapping_sub(1).saturating_sub(self.plain.rows[at].times_sampled) as usize
                + 1
        };
        if eligible(&self.plain).into_iter().map(left).sum::<usize>() < count {
            return assert_eq!(drawn.unwrap_err(), ErrorKind::NothingToSample);
        }
        let batch = drawn.unwrap();
        self.plain.check_batch(Kind::Transition, &batch);
        for &id in &batch.ids {
            let at = self.plain.find(id);
            if let Some(order) = ORDERS[which].1 {
                assert_eq!(Some(at), self.plain.first(order, eligible(&self.plain).into_iter()));
            }
            let row = &mut self.plain.rows[at];
            row.times_sampled += 1;
            row.is_live = row.times_sampled != self.limit;
        }
    }
}

fn run(seed: u64) {
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(seed));
    let (remover, limit) = (REMOVERS[seed as usize % 6], [0, 2, 1, 0][seed as usize / 6 % 4]);
    let capacity = random.random_range(5..70);
    let settings = TableOptions::new().remover(remover).max_times_sampled(limit).mutable(["state"]);
    let open = |name: &str, capacity: usize| {
        let settings = settings.clone().capacity(capacity as u64);
        let db = options().keep_open(true).cache_bytes(seed as usize % 2 * (1 << 20)).threads(1);
        Opened::new(db.open(scratch.file(name)).unwrap(), &settings, true, limit > 0)
    };
    let plain = Plain { gives_next: random.random(), ..Plain::default() };
    let both = vec![open("steady", capacity), open("other", capacity)];
    let mut run = Run { random, plain, remover, capacity, limit, lasts: [None; 3], clock: 0, both };
    run.add(0);
    run.both[1].db.commit().unwrap();
    let follower = options().read_only(true).threads(1).open(scratch.file("other")).unwrap();
    let follower = Opened::new(follower, &settings, false, limit > 0);

    let streams = run.random.random_range(1..=3);
    for turn in 0..1500 {
        let stream = run.random.random_range(0..streams);
        match run.random.random_range(0..314) {
            300..308 => run.draw_whole(),
            308..311 => run.remove(),
            311..313 => run.remove_episode(),
            313 => run.resize(),
            0..220 => run.add(stream),
            220..228 => run.end(stream, false),
            228..232 => run.end(stream, true),
            232..260 => run.update(),
            260..292 => run.draw(),
            292..298 => {
                run.both[1].db.commit().unwrap();
                follower.check(&run.plain, true);
                let top = run.plain.live().filter(|&at| run.plain.has_next(at));
                let top =
                    run.plain.first(Remover::MaxHeap, top).map(|at| vec![run.plain.rows[at].id]);
                assert_eq!(follower.orders[3].sample(1).ok().map(|batch| batch.ids), top);
            }
            298 => {
                run.both.pop().unwrap().db.close().unwrap();
                run.both.push(open("other", run.capacity));
            }
            _ => {
                let Opened { db, table, orders, .. } = &run.both[1];
                db.checkpoint_keeping_last("now", b"", 1).unwrap();
                let _ = orders[4].sample(2);
                table.clear().unwrap();
                db.restore_with(&RestoreOptions::newest().keep_open(true)).unwrap();
            }
        }
        if turn % 7 == 0 {
            run.both[turn / 7 % 2].check(&run.plain, limit == 0);
        }
    }
    let Run { plain, both, .. } = run;
    let was_repacked = plain.rows.last().unwrap().id >= plain.rows.len() as u64;
    assert!(was_repacked || limit > 0 || !matches!(remover, Remover::Lifo | Remover::MinHeap));
    drop((both, follower));
    let findings = replaydb::verify(scratch.file("other"), RecoveryOptions::new()).unwrap();
    assert_eq!((findings.damage, findings.steps), (vec![], plain.live().count() as u64));
    assert_eq!(replaydb::testing::unneeded_blobs(&scratch.file("other")).unwrap(), 0);
}

#[test]
fn every_remover_sampler_and_window_agrees_with_a_plain_model() {
    for seed in seeds("REPLAYDB_MODEL_SEEDS", 24) {
        println!("seed {seed}");
        run(seed);
    }
}
