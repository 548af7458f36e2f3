use std::collections::BTreeSet;

use super::cover::{Member, choose};
use super::*;
use crate::dice::Dice;

fn holds_in_order(input: &[u8], wanted: &[u8]) -> bool {
    let mut rest = input.iter();
    wanted.iter().all(|byte| rest.any(|other| other == byte))
}

#[test]
fn only_the_bytes_that_matter_are_left() {
    let mut dice = Dice::new(1);
    for _ in 0..100 {
        let input: Vec<u8> = (0..dice.between(1, 600)).map(|_| dice.byte()).collect();
        let mut wanted: Vec<u8> = input.iter().copied().filter(|_| dice.one_in(40)).collect();
        wanted.extend(wanted.is_empty().then_some(input[0]));
        let result = minimise(&input, |candidate| Ok(holds_in_order(candidate, &wanted).into()));
        assert_eq!(result.unwrap(), wanted);
    }
}

#[test]
fn a_large_input_with_a_fixed_offset_is_filled_in_few_runs() {
    let mut dice = Dice::new(2);
    let mut input: Vec<u8> = (0..100_000).map(|_| dice.byte()).collect();
    input[70_001] = b'!';
    let mut runs = 0;
    let result = minimise(&input, |candidate| {
        runs += 1;
        Ok((candidate.get(70_001) == Some(&b'!')).into())
    });
    assert_eq!(result.unwrap(), [&[b'0'; 70_001][..], b"!"].concat());
    assert!(runs < 400, "{runs}");
}

#[test]
fn whole_messages_go_first() {
    use forksrv::conversation::{SEPARATOR, messages};
    let join = |parts: &[&str]| Vec::from_iter(parts.iter().map(|part| part.as_bytes())).join(&SEPARATOR[..]);
    let input = join(&["hello", "login", "list", "list", "boom", "quit", "bye"]);
    let mut accepted = Vec::new();
    let result = minimise(&input, |candidate| {
        let is_same = [&b"login"[..], b"boom"].iter().all(|&it| messages(candidate).any(|other| other == it));
        accepted.extend(is_same.then(|| candidate.to_vec()));
        Ok(is_same.into())
    });
    assert_eq!(result.unwrap(), join(&["login", "boom"]));
    assert!(accepted.iter().flat_map(|it| messages(it)).all(|it| messages(&input).any(|whole| whole == it)));
}

#[test]
fn a_stop_keeps_the_best_so_far() {
    let mut verdicts = [Verdict::Same, Verdict::Stop].into_iter();
    assert_eq!(minimise(b"abcdefgh", |_| Ok(verdicts.next().unwrap())).unwrap(), b"abcd");
}

#[test]
fn proofs_are_few_where_guesses_are_good_and_decide_where_they_are_not() {
    let input = b"some text with an X and a Y in it, and more text";
    let proofs_for = |guessed: &[u8], sees_y: bool| {
        let mut proofs = 0;
        let guess = |candidate: &[u8]| {
            let signature = u64::from(sees_y && candidate.contains(&b'Y'));
            Ok(if holds_in_order(candidate, guessed) { Guess::Maybe { signature } } else { Guess::Different })
        };
        let result = minimise_with_proof(input, guess, |candidate| {
            proofs += 1;
            Ok(holds_in_order(candidate, b"XY"))
        });
        assert_eq!(result.unwrap(), b"XY");
        proofs
    };
    assert_eq!(proofs_for(b"XY", false), 1);
    assert_eq!(proofs_for(b"X", true), 4);
    assert!(proofs_for(b"X", false) > 4);
}

#[test]
fn a_cover_has_every_feature_and_nothing_to_spare() {
    let mut dice = Dice::new(3);
    for _ in 0..200 {
        let members: Vec<Member> = (0..dice.below(30))
            .map(|_| Member { len: dice.below(9), features: (0..40).filter(|_| dice.one_in(6)).collect() })
            .collect();
        let union = |chosen: &mut dyn Iterator<Item = usize>| -> BTreeSet<u32> {
            chosen.flat_map(|index| members[index].features.iter().copied()).collect()
        };
        let (kept, all) = (choose(&members), union(&mut (0..members.len())));
        assert_eq!(union(&mut kept.iter().copied()), all);
        for &spared in &kept {
            assert_ne!(union(&mut kept.iter().copied().filter(|&index| index != spared)), all);
        }
    }
}
