//! What goes in comes out, and what is cast on the way.

use replaydb::{DType, ErrorKind, Field, Schema, Step, Steps, TableOptions, Value};

use crate::support::*;

#[test]
fn every_dtype_and_width_comes_back_bit_for_bit() {
    use DType::*;
    const ROWS: usize = 700;
    let dtypes = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64];
    let shapes: [&[usize]; 7] = [&[], &[0], &[1], &[3], &[5, 3], &[63], &[2, 3, 23]];
    let mut fields = Vec::new();
    for (dtype, shape) in dtypes.into_iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape))) {
        let shape = [&[ROWS], shape].concat();
        // Random bits include NaNs with payloads, negative zero and subnormals.
        let mut bytes =
            noise(fields.len() as u64, dtype.size().unwrap() * shape.iter().product::<usize>());
        bytes.iter_mut().filter(|_| dtype == Bool).for_each(|byte| *byte &= 1);
        fields.push((format!("{dtype}{shape:?}"), dtype, shape, bytes));
    }
    let blobs: Vec<Vec<u8>> = (0..ROWS).map(|row| noise(0, row * row % 5000)).collect();
    let mut steps = Steps::new().with("blob", Value::byte_strings(&blobs));
    for (name, dtype, shape, bytes) in &fields {
        steps = steps.with(name, Value::from_raw(*dtype, shape, bytes));
    }
    let scratch = Scratch::new();
    ring(&scratch.open(), 1000).extend(&steps).unwrap();

    let batch = everything(&ring(&scratch.open(), 1000));
    assert!(batch.get("blob").unwrap().items() == blobs);
    for (name, dtype, shape, bytes) in &fields {
        let array = batch.get(name).unwrap();
        assert!(
            (array.dtype(), array.shape(), array.as_bytes()) == (*dtype, shape, bytes),
            "{name}"
        );
    }
}

#[test]
fn later_writes_are_cast_as_a_numpy_user_expects() {
    let scratch = Scratch::new();
    let schema =
        Schema::new([Field::new("action", DType::U8, &[]), Field::new("reward", DType::F32, &[])]);
    let table =
        scratch.open().table_with("t", TableOptions::new().schema(schema.unwrap())).unwrap();
    table.add(&Step::new().with("reward", 2).with("action", 255i64)).unwrap();
    let steps = Steps::new()
        .with("action", &[true, false])
        .with("reward", Value::from(&[0.1f64, 0.2]).with_shape(&[2, 1]))
        .with("truncated", Value::from(&[0.0f64, 1.0]).with_shape(&[2, 1]));
    table.extend(&steps).unwrap();
    let batch = everything(&table);
    assert_eq!(values::<u8>(&batch, "action"), [255, 1, 0]);
    assert_eq!(values::<f32>(&batch, "reward"), [2.0, 0.1, 0.2]);
    assert_eq!(values::<bool>(&batch, "truncated"), [false, false, true]);
}

#[test]
fn a_next_value_is_compared_after_casting() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    table.add(&Step::new().with("observation", 0.0f32).with("next_observation", 0.1f64)).unwrap();
    table.add(&Step::new().with("observation", 0.1f32).with("next_observation", f32::NAN)).unwrap();
    table.add(&Step::new().with("observation", f32::NAN)).unwrap();
    assert_eq!(episode_lengths(&table), [3]);
}

#[test]
fn any_field_can_have_a_next_form() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    let steps =
        Steps::new().with("state", &[1, 2]).with("next_state", &[2, 3]).with("next_goal", &[8, 9]);
    table.extend(&steps).unwrap();
    let schema = table.schema().unwrap().unwrap();
    let names: Vec<_> = schema.fields().iter().map(Field::name).collect();
    assert_eq!(names, ["state", "next_goal", "terminated", "truncated"]);
    assert_eq!(values::<i32>(&everything(&table), "next_state"), [2, 3]);
}

#[test]
fn only_the_chosen_fields_are_returned() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    let step =
        Step::new().with("observation/a", 1).with("observation/b", 2).with("observations", 3);
    table.add(&step.with("reward", 4).with("discount", 0.5).with("terminated", true)).unwrap();
    let names = |options| {
        let batch = table.sampler(options).unwrap().sample(1).unwrap();
        batch.iter().map(|(name, _)| name).collect::<Vec<_>>().join(" ")
    };
    let chosen = seeded().fields(["observation", "next_observation/b"]);
    assert_eq!(names(chosen), "observation/a observation/b next_observation/b");
    assert_fails(
        table.sampler(seeded().fields(["rewards"])),
        ErrorKind::InvalidInput,
        &["rewards"],
    );

    let n_step = seeded().n_step(2, 0.9);
    assert_fails(table.sampler(n_step.clone()), ErrorKind::InvalidInput, &["discount"]);
    let batch = table.sampler(n_step.fields(["reward", "discount"])).unwrap().sample(1).unwrap();
    assert_eq!([values::<f32>(&batch, "reward"), values(&batch, "discount")], [[4.0], [0.0]]);
}

#[test]
fn a_declared_next_value_is_not_made_up() {
    let scratch = Scratch::new();
    let schema = Schema::new(["state", "next_state"].map(|name| Field::new(name, DType::I32, &[])));
    let table =
        scratch.open().table_with("t", TableOptions::new().schema(schema.unwrap())).unwrap();
    table.extend(&Steps::new().with("state", &[1, 2, 3])).unwrap();
    assert_eq!(drawn_ids(&table.sampler(seeded()).unwrap()), [0, 1]);
}

#[test]
fn an_empty_write_or_batch_is_no_error() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    write_episode(&table, 0, 5, None);
    write_episode(&table, 77, 0, None);
    assert_eq!(episode_lengths(&table), [5]);
    assert_eq!(table.get(&[], None).unwrap().get("reward").unwrap().shape(), [0]);
    for options in [prioritized().n_step(2, 0.5), seeded().slice_length(2).pad(true)] {
        let batch = table.sampler(options.frame_stack(3)).unwrap().sample(0).unwrap();
        assert_eq!(batch.get("next_observation").unwrap().shape().last(), Some(&3));
        assert!(batch.is_empty());
    }
}
