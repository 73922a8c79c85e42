//! One table in memory: a few parts that each own their state, under a thin coordinator.
//!
//! | Part | Owns | Keeps true |
//! |---|---|---|
//! | [`StoredSteps`] | The rows, and where they are | The stamp changes with the steps |
//! | [`LoggedEpisodes`] | The index and the episode log | Replaying the log gives the index |
//! | [`LoggedPriorities`] | The logs of priorities | Every change is in the next commit |
//! | [`Admission`] | The remover and the rate limiter | The table fits, and the counts add up |
//!
//! [`TableState`] has what needs several of them: here, in `write.rs`, in `edit.rs` and in `saving.rs`.

mod admission;
mod authorship;
mod clients;
mod consumers;
mod edit;
mod episodes;
mod fillers;
mod gate;
mod later;
mod metrics;
mod name;
mod poll;
mod priorities;
mod repack;
mod saving;
mod shared;
mod source;
mod stamp;
mod steps;
mod write;

pub(crate) use admission::Admission;
pub(crate) use authorship::Authorship;
pub use clients::STREAMS_PER_CLIENT;
pub(crate) use clients::{Clients, seat_of, streams_of};
pub(crate) use consumers::Consumer;
pub use fillers::Autoreset;
pub(crate) use gate::{Side, Wait};
pub use metrics::{TableMetrics, Waits};
pub(crate) use poll::{Freshness, Poll};
pub(crate) use shared::SharedTable;
pub(crate) use source::Source;
pub(crate) use steps::{StoredSteps, Versions};

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use self::episodes::LoggedEpisodes;
use self::fillers::Fillers;
use self::priorities::LoggedPriorities;
use self::repack::Repack;
use self::stamp::Change;
use crate::index::{Episodes, Event, Index, ViewKey};
use crate::model::{Author, End, IMPORT_STREAM, Result, Settings, TableOptions, bail};
use crate::sampling::Strategy;
use crate::sampling::draw::{Picked, pick_within};
use crate::storage::{ClientSeat, Cursor, Rows, SavedTable, Storage};

pub(crate) struct TableState {
    settings: Settings,
    steps: StoredSteps,
    episodes: LoggedEpisodes,
    priorities: LoggedPriorities,
    admission: Admission,
    repack: Option<Box<Repack>>,
    /// The table as the file has it, for as long as only its fields have been loaded.
    unloaded: Option<Box<SavedTable>>,
    /// The named samplers.
    samplers: BTreeMap<String, Arc<Mutex<Cursor>>>,
    pub fillers: Fillers,
    pub clients: Clients,
    pub authorship: Authorship,
    /// Whether its open episodes are to be cut before the next write or batch.
    pub is_cut_due: bool,
}

impl TableState {
    pub fn new(storage: &Arc<Storage>, settings: Settings) -> Self {
        Self {
            steps: StoredSteps::new(storage),
            episodes: LoggedEpisodes::new(storage, 0),
            priorities: LoggedPriorities::new(storage, &settings),
            admission: Admission::new(storage, &settings),
            repack: None,
            unloaded: None,
            samplers: BTreeMap::new(),
            fillers: Fillers::default(),
            clients: Clients::default(),
            authorship: Authorship::default(),
            is_cut_due: false,
            settings,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn steps(&self) -> &StoredSteps {
        &self.steps
    }

    pub fn index(&self) -> &Index {
        &self.episodes.index
    }

    #[inline]
    pub fn episodes(&self) -> &Episodes {
        &self.index().episodes
    }

    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    #[inline]
    pub fn versions(&self) -> Versions {
        Versions { priorities: self.priorities.version(), ..self.steps.versions() }
    }

    /// Fails if a batch of `count` must wait.
    #[inline]
    pub fn admit_batch(&self, count: u64) -> Result<()> {
        self.admission.admit(Side::Samplers, count, self.episodes())
    }

    /// Checks `options` against the table's own, and takes a schema that it still lacks.
    pub fn agree_to(&mut self, options: TableOptions, is_writer: bool) -> Result<()> {
        let is_blank = self.steps.rows().is_none() && self.steps.source().is_none();
        // A mistyped name is found only at the first write, and must be open to correction.
        if let Some(names) = options.mutable.as_ref().filter(|_| is_blank) {
            self.settings.mutable = names.iter().cloned().collect();
        }
        if let Some(formats) = options.images.as_ref().filter(|_| is_blank) {
            self.settings.images.clone_from(formats);
        }
        let mutable = self.steps.rows().map(Rows::mutable_names).unwrap_or_default();
        options.check_against(&self.settings, &mutable)?;
        match (options.schema, self.steps.schema()) {
            (Some(given), Some(stored)) if !given.agrees_with(stored) => bail!(
                InvalidInput,
                "its fields are {stored}, but {given} were given; leave the schema out, or name a new table"
            ),
            (Some(given), None) if is_writer && is_blank => {
                self.steps.set_schema(given, &self.settings)
            }
            _ => Ok(()),
        }
    }

    /// Makes `change`, and notes who has. Cutting an episode does not count: it keeps the stamp.
    #[inline]
    pub fn change_as<T>(&mut self, author: Author, change: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.versions();
        let (result, after) = (change(self), self.versions());
        let has_new_steps = after.steps != before.steps && !self.steps.is_stamped();
        if has_new_steps || after.priorities != before.priorities {
            self.note_change(author);
        }
        result
    }

    pub fn note_change(&mut self, author: Author) {
        self.authorship.note_change(author, || self.steps.storage.new_series());
    }

    /// Brings the stamp up to date.
    fn stamp(&mut self) {
        if !self.steps.is_stamped() {
            let change = self.take_change();
            self.steps.stamp.renew(change, &self.steps.storage);
            self.steps.keep_stamp();
        }
    }

    fn take_change(&mut self) -> Change {
        Change { held: self.episodes().held(), first_altered: self.episodes.first_altered.take() }
    }

    /// Comes after every change to the steps: evicts, and brings the parts in line.
    #[inline]
    fn settle(&mut self) {
        self.admission.remove_dead_ends(&mut self.episodes, &self.steps);
        self.admission.evict_to_fit(&mut self.episodes, 0);
        let unneeded_finals = self.episodes.settle();
        self.steps.settle(self.episodes.index.episodes.oldest, unneeded_finals);
        self.admission.wake(Side::Samplers);
    }

    /// The cursor of a named sampler, or `start` if it is new.
    pub fn take_up_sampler(
        &mut self,
        name: &str,
        start: Cursor,
        seed: Option<u64>,
    ) -> Result<Arc<Mutex<Cursor>>> {
        let shared = self.samplers.entry(name.into()).or_insert_with(|| Arc::new(start.into()));
        let mut saved = shared.lock();
        if let Some(seed) = seed.filter(|&seed| seed != saved.seed) {
            bail!(InvalidInput, "sampler {name:?} has seed {}, but {seed} was given", saved.seed);
        }
        // The same script gives the same starting beta, and must get the annealed one back.
        if saved.initial_beta != start.initial_beta {
            (saved.initial_beta, saved.beta) = (start.initial_beta, start.beta);
        }
        Ok(shared.clone())
    }

    /// Has the table keep what a new sampler needs to know, and learn what that can draw.
    pub fn welcome_sampler(&mut self, has_heap: bool, consumer: Option<&Arc<Consumer>>) {
        if has_heap {
            self.priorities.keep_touches();
        }
        consumer.into_iter().for_each(|consumer| self.admission.add_consumer(consumer));
    }

    pub fn lease_view(&mut self, key: ViewKey) -> Arc<ViewKey> {
        self.episodes.index.lease_view(key)
    }

    /// Removes the dead ends that no write has, since they came before the samplers.
    pub fn prepare_batch(&mut self) {
        if self.admission.remove_dead_ends(&mut self.episodes, &self.steps) {
            self.settle();
        }
    }

    /// Picks steps that may each still be sampled as often as they come.
    pub fn pick_rationed(
        &mut self,
        strategy: Strategy,
        key: &ViewKey,
        cursor: &mut Cursor,
        count: usize,
    ) -> Result<Picked> {
        let limit = self.settings.max_times_sampled.unwrap_or(u32::MAX);
        pick_within(limit, strategy, (&mut self.episodes.index, key), cursor, count)
    }

    /// Counts a batch of `count` that is handed over. `steps` are its own, if the table limits how
    /// often each is sampled.
    pub fn count_batch(&mut self, author: Author, count: u64, steps: &[u64]) {
        if !steps.is_empty() {
            self.note_change(author);
        }
        if self.admission.count_batch(&mut self.episodes, count, steps) {
            self.settle();
        }
    }

    /// Waiting with this until it matters lets a program look at a stopped run without changing it.
    #[inline]
    pub fn cut_if_due(&mut self) {
        if std::mem::take(&mut self.is_cut_due) && self.steps.source().is_none() {
            self.free_streams(0..IMPORT_STREAM);
        }
    }

    /// What is known of the client, or else a free seat whose streams are ready for it.
    pub fn seat_client(&mut self, client: u128) -> Result<ClientSeat> {
        let known = self.clients.admit(client, &self.episodes.index.episodes)?;
        if self.clients.seat(client).is_none() {
            self.free_streams(streams_of(known.seat));
        }
        Ok(known)
    }

    /// Readies streams for environments that start afresh.
    pub fn free_streams(&mut self, streams: Range<u32>) {
        self.fillers.forget(streams.clone());
        self.cut_streams(streams);
    }

    pub fn cut_streams(&mut self, streams: Range<u32>) {
        let open = self.episodes().open_episodes().map(|open| open.0);
        for stream in Vec::from_iter(open.filter(|stream| streams.contains(stream))) {
            self.cut(stream);
        }
    }

    fn cut(&mut self, stream: u32) {
        if let (Some(_), Some(rows)) = (self.episodes().open_episode(stream), self.steps.rows_mut())
        {
            rows.finish_episode(stream);
            // To a run that has attached the table, an open episode was cut already.
            self.stamp();
            let live = self.episodes().live_steps;
            self.episodes.record(Event::End { stream, end: End::default() });
            self.settle();
            if self.episodes().live_steps == live {
                self.steps.keep_stamp();
            }
        }
    }
}
