//! Joins the head of one input to the tail of another.

use crate::dice::Dice;

/// Writes to `joined` an input that equals neither parent. Returns false if they are too alike for that.
pub fn splice(dice: &mut Dice, head: &[u8], tail: &[u8], joined: &mut Vec<u8>) -> bool {
    let pairs = || head.iter().zip(tail);
    match (pairs().position(|(a, b)| a != b), pairs().rposition(|(a, b)| a != b)) {
        (Some(first), Some(last)) if first < last => {
            let cut = dice.between(first + 1, last);
            joined.clear();
            joined.extend_from_slice(&head[..cut]);
            joined.extend_from_slice(&tail[cut..]);
            true
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_cut_falls_between_the_differences() {
        let (mut dice, mut joined) = (Dice::new(3), Vec::new());
        let mut results = BTreeSet::new();
        for _ in 0..100 {
            assert!(splice(&mut dice, b"=abc=", b"=XYZ=+", &mut joined));
            results.insert(joined.clone());
        }
        assert_eq!(results, [b"=aYZ=+".to_vec(), b"=abZ=+".to_vec()].into());
        assert!(!splice(&mut dice, b"=a=", b"=X=+", &mut joined));
    }
}
