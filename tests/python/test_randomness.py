"""The uniform draws, derived again from their description in docs/file-format.md."""

from reference import make, write_hdf5

WORD = 2**64 - 1


def scramble(bits):
    bits &= WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & WORD
    return bits ^ bits >> 31


def rotate(bits, by):
    return (bits << by | bits >> 64 - by) & WORD


def xoshiro256plusplus(a, b, c, d):
    while True:
        yield rotate(a + d & WORD, 23) + a & WORD
        c, d, shifted = c ^ a, d ^ b, b << 17 & WORD
        a, b = a ^ d, b ^ c
        c, d = c ^ shifted, rotate(d, 45)


def test_a_seed_gives_the_documented_draws(cli, tmp_path):
    seed, batch = 42, 0
    state = [
        scramble(scramble(seed + word * 0x9E3779B97F4A7C15) + scramble(batch))
        for word in [1, 2, 3, 4]
    ]
    words = xoshiro256plusplus(*state)
    cli.run("import", write_hdf5(tmp_path / "data", make(rows=1000)))
    drawn = cli.json("sample", "--seed", seed)["ids"]
    assert drawn == [next(words) * 1000 >> 64 for _ in range(256)]
