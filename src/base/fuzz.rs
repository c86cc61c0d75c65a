//! Seeded damage to valid input, for the tests of everything that we parse ourselves.

/// `count` damaged copies of `seeds`, the same on every run. `LEASEGATE_FUZZ=N` makes it N times as many.
pub fn mutations<'a>(seeds: impl IntoIterator<Item = &'a [u8]>, count: usize) -> impl Iterator<Item = Vec<u8>> {
    const TOKENS: [&[u8]; 10] =
        [b"/", b"%2F", b"%ff", b"\"", b"-", b"null", b"1e999", b"18446744073709551615", b"{", b"\xff"];
    let seeds: Vec<_> = seeds.into_iter().collect();
    let scale = std::env::var("LEASEGATE_FUZZ").map_or(1, |scale| scale.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count * scale).map(move |_| {
        let mut bytes = rng.choice(&seeds).unwrap().to_vec();
        for _ in 0..rng.usize(1..4) {
            let from = rng.usize(..=bytes.len());
            let to = bytes.len().min(from + rng.usize(..12));
            let insert = match rng.u8(..5) {
                0 => Vec::new(),
                1 => vec![rng.u8(..)],
                2 => bytes[from..to].repeat(2),
                3 => bytes[from..to].iter().map(|byte| byte ^ (1 << rng.u8(..4))).collect(),
                _ => rng.choice(TOKENS).unwrap().to_vec(),
            };
            bytes.splice(from..to, insert);
        }
        bytes
    })
}

/// Property tests draw the same cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
