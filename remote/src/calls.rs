//! The calls that an embedded database and a served one both have, each listed once. The bindings
//! hold these traits' objects, and so need not know which kind they have.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use engine::model::bail;
use engine::{
    Attributes, Autoreset, Batch, CheckpointInfo, EpisodeInfo, GetOptions, Metrics, Prefetch,
    RateLimiter, RestoreOptions, Result, Resumed, SamplerOptions, Scan, Schema, Selection,
    Statistics, StatisticsOptions, Step, Steps, TableOptions, Value,
};
use serde_json::Value as Json;

use crate::protocol::{Effect, PlainCall, from_value, to_value};
use crate::{Client, Mix, Sampler, Table};

/// Makes a trait of a list of calls, and implements it for the engine's type and the client's by
/// calling their methods of the same names.
///
/// A `plain` call has arguments and a result that JSON can hold, so no NaN, and an [`Effect`]. The
/// client's method is written here, and so is the function with which the server answers it.
///
/// A call that is `by_hand` has arrays, or rules of its own, so its way is written out in `client`,
/// `protocol` and `server`. After `=>` comes a function that gives both results one type.
macro_rules! calls {
    (
        $(#[$about:meta])* trait $Calls:ident for $Embedded:ty, $Served:ty;
        plain, answered by $answer:ident {$(
            $(#[$doc:meta])* $effect:ident fn $name:ident($($arg:ident: $Arg:ty),*) -> $Out:ty;
        )*}
        by_hand { $($others:tt)* }
    ) => {
        impl $Served {$(
            $(#[$doc])*
            ///
            /// # Errors
            #[doc = concat!("As [`", stringify!($Embedded), "::", stringify!($name), "`].")]
            pub fn $name(&self, $($arg: $Arg),*) -> Result<$Out> {
                let (method, arguments) = (stringify!($name).into(), to_value(($($arg,)*))?);
                self.send(PlainCall { method, arguments, effect: Effect::$effect })
            }
        )*}

        pub(crate) fn $answer(embedded: &$Embedded, call: &PlainCall) -> Result<Json> {
            match &*call.method {
                $(stringify!($name) => {
                    let ($($arg,)*): ($($Arg,)*) = from_value(&call.arguments)?;
                    to_value(embedded.$name($($arg),*)?)
                })*
                other => bail!(InvalidInput, "there is no call {other:.80}"),
            }
        }

        calls! {
            $(#[$about])* trait $Calls for $Embedded, $Served;
            by_hand { $(fn $name($($arg: $Arg),*) -> Result<$Out>;)* $($others)* }
        }
    };
    (
        $(#[$about:meta])* trait $Calls:ident for $Embedded:ty, $Served:ty;
        by_hand {$( fn $name:ident($($arg:ident: $Arg:ty),*) -> $Out:ty $(=> $unify:path)?; )*}
    ) => {
        $(#[$about])*
        pub trait $Calls: Any + Debug + Send + Sync {
            $(fn $name(&self, $($arg: $Arg),*) -> $Out;)*
        }
        impl $Calls for $Embedded {
            $(fn $name(&self, $($arg: $Arg),*) -> $Out { $($unify)?(self.$name($($arg),*)) })*
        }
        impl $Calls for $Served {
            $(fn $name(&self, $($arg: $Arg),*) -> $Out { $($unify)?(self.$name($($arg),*)) })*
        }
    };
}

calls! {
    /// A database, embedded or served.
    trait DatabaseCalls for engine::Database, Client;
    plain, answered by answer_for_database {
        /// Rises whenever step ids are rewound, by a restore or a crash.
        Read fn epoch() -> u64;
        /// The checkpoints, oldest first.
        Read fn checkpoints() -> Vec<CheckpointInfo>;
        /// Deletes a checkpoint.
        Change fn delete_checkpoint(name: &str) -> ();
        /// Gives a table another name. Its handles and their samplers know only the old one, so get
        /// it again.
        Change fn rename_table(old: &str, new: &str) -> ();
        /// Deletes a table.
        Change fn delete_table(name: &str) -> ();
        /// For the frameworks' buffers.
        #[doc(hidden)]
        Change fn checkpoint_outside_run(name: &str, state: Vec<u8>) -> ();
        /// For the frameworks' buffers.
        #[doc(hidden)]
        Read fn has_others_imports_since(checkpoint: &str, table: &str) -> bool;
    }
    by_hand {
        fn table_with(name: &str, options: TableOptions) -> Result<AnyTable> => any_table;
        fn tables() -> Result<Vec<AnyTable>> => any_tables;
        fn metrics() -> Result<Metrics>;
        fn commit() -> Result<()>;
        fn checkpoint_keeping_last(name: &str, state: &[u8], keep_last: usize) -> Result<()>;
        fn checkpoint_state(checkpoint: &CheckpointInfo) -> Result<Vec<u8>>;
        fn restore_with(options: &RestoreOptions) -> Result<Vec<u8>>;
        fn resume_quietly(options: &RestoreOptions) -> Result<Resumed>;
        fn undo_restore() -> Result<()>;
        fn abandon_run() -> Result<()>;
        fn close() -> Result<()>;
    }
}

calls! {
    /// A table, embedded or served.
    trait TableCalls for engine::Table, Table;
    plain, answered by answer_for_table {
        /// The fields, or `None` before the first write.
        Read fn schema() -> Option<Schema>;
        /// The number of live steps.
        Read fn len() -> u64;
        /// Whether there is no live step.
        Read fn is_empty() -> bool;
        /// The number of episodes that have a live step.
        Read fn num_episodes() -> u64;
        /// For the frameworks' buffers.
        #[doc(hidden)]
        Read fn recorded_steps() -> u64;
        /// Removes every step, and commits.
        Change fn clear() -> ();
        /// Removes the steps of episodes, and returns how many of the episodes had any.
        Change fn remove_episodes(episodes: Vec<u64>) -> u64;
        /// Changes the capacity, and returns how many steps that has evicted.
        Change fn resize(capacity: Option<u64>) -> u64;
        /// Changes the rate limiter.
        Change fn set_rate_limiter(limiter: Option<RateLimiter>) -> ();
        /// Drops a field.
        Change fn drop_field(name: &str) -> ();
        /// Lets updates overwrite a field.
        Change fn make_mutable(name: &str) -> ();
    }
    by_hand {
        fn name() -> &str;
        fn capacity() -> Option<u64>;
        fn ids() -> Result<Vec<u64>>;
        fn episodes() -> Result<Vec<EpisodeInfo>>;
        fn attributes() -> Result<Attributes>;
        fn set_attributes(episode: Option<u64>, attributes: &Attributes) -> Result<()>;
        fn priorities(ids: &[u64]) -> Result<Vec<f32>>;
        fn locate(ids: &[u64]) -> Result<(Vec<u64>, Vec<u64>)>;
        fn remove(ids: &[u64]) -> Result<u64>;
        fn add_field(name: &str, default: Value<'_>, is_mutable: bool) -> Result<()>;
        fn scan(selection: &Selection) -> Result<Scan>;
        fn get_with(ids: &[u64], options: &GetOptions) -> Result<Batch>;
        fn episode(id: u64, fields: Option<&[&str]>) -> Result<Batch>;
        fn statistics(options: StatisticsOptions<'_>) -> Result<Vec<Statistics>>;
        fn check_outline(steps: &Steps<'_>, leading: &[usize]) -> Result<()>;
        fn add(step: &Step<'_>) -> Result<Option<u64>> => optional;
        fn extend(steps: &Steps<'_>) -> Result<Option<Range<u64>>> => optional;
        fn add_vector(steps: &Steps<'_>, autoreset: Autoreset, mask: Option<&[bool]>)
            -> Result<Option<Range<u64>>> => optional;
        fn end_episode(stream: u32, attributes: Option<&Attributes>) -> Result<()>;
        fn discard_episode(stream: u32) -> Result<u64>;
        fn update(ids: Value<'_>, values: &Steps<'_>) -> Result<usize>;
        fn update_priorities(ids: &[u64], priorities: &[f32]) -> Result<usize>;
        fn sampler(options: SamplerOptions) -> Result<AnySampler> => any_sampler;
    }
}

calls! {
    /// A sampler, embedded or served. A server may lose one, so its plain calls only `Read`.
    trait SamplerCalls for engine::Sampler, Sampler;
    plain, answered by answer_for_sampler {
        /// The current exponent of the importance weights.
        Read fn beta() -> f64;
        /// How many steps it can draw now.
        Read fn num_eligible() -> u64;
    }
    by_hand {
        fn set_beta(beta: f64) -> Result<()>;
        fn sample(count: usize) -> Result<Batch>;
        fn sample_within(count: usize, timeout: Duration) -> Result<Batch>;
        fn batches(count: usize, prefetch: Prefetch) -> AnyBatches => Box::new;
    }
}

calls! {
    /// A mix, embedded or served.
    trait MixCalls for engine::Mix, Mix;
    by_hand {
        fn sample(count: usize) -> Result<Batch>;
        fn sample_within(count: usize, timeout: Duration) -> Result<Batch>;
        fn batches(count: usize, prefetch: Prefetch) -> AnyBatches => Box::new;
        fn update_priorities(ids: &[u64], priorities: &[f32]) -> Result<usize>;
    }
}

pub type AnyTable = Arc<dyn TableCalls>;
pub type AnySampler = Box<dyn SamplerCalls>;
pub type AnyBatches = Box<dyn Iterator<Item = Result<Batch>> + Send>;

/// As `Mix::new`, of the kind that the samplers are.
pub fn mix(members: &[(&dyn SamplerCalls, f64)]) -> Result<Box<dyn MixCalls>> {
    fn all_as<S: Any + Clone>(members: &[(&dyn SamplerCalls, f64)]) -> Option<Vec<(S, f64)>> {
        members
            .iter()
            .map(|m| Some(((m.0 as &dyn Any).downcast_ref::<S>()?.clone(), m.1)))
            .collect()
    }
    match (all_as(members), all_as(members)) {
        (Some(embedded), _) => Ok(Box::new(engine::Mix::new(embedded)?)),
        (_, Some(served)) => Ok(Box::new(Mix::new(served)?)),
        _ => bail!(InvalidInput, "a mix cannot have both a server's samplers and this process's"),
    }
}

/// As `Table::copy_from`, of the kind that both tables are.
pub fn copy(into: &dyn TableCalls, source: &dyn TableCalls, selection: &Selection) -> Result<u64> {
    fn both_as<T: Any>(tables: [&dyn Any; 2]) -> Option<(&T, &T)> {
        tables[0].downcast_ref().zip(tables[1].downcast_ref())
    }
    match (both_as::<engine::Table>([into, source]), both_as::<Table>([into, source])) {
        (Some((into, source)), _) => into.copy_from(source, selection),
        (_, Some((into, source))) => into.copy_from(source, selection),
        _ => Err(crate::client::across_servers()),
    }
}

fn any_table(table: Result<impl TableCalls>) -> Result<AnyTable> {
    Ok(Arc::new(table?))
}

fn any_tables(tables: Result<Vec<impl TableCalls>>) -> Result<Vec<AnyTable>> {
    tables?.into_iter().map(Ok).map(any_table).collect()
}

fn any_sampler(sampler: Result<impl SamplerCalls>) -> Result<AnySampler> {
    Ok(Box::new(sampler?))
}

/// Only a client can hold a write back, and then has no ids for it.
fn optional<T>(ids: Result<impl Into<Option<T>>>) -> Result<Option<T>> {
    ids.map(Into::into)
}
