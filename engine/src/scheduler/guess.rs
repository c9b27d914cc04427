//! Guesses how a text goes on, from where its end has occurred before.

/// The shortest repeat that is trusted at all.
const LEAST_REPEAT: usize = 4;
/// No longer one is looked for.
const MOST_REPEAT: usize = 48;
/// After so many steps, a repeat may be one token shorter again.
const STEPS_TO_FORGIVE: usize = 16;

/// The longer the repeat, the more is guessed. So guesses grow while they hold, and each miss asks for a longer repeat.
#[derive(Default)]
pub(super) struct Guesser {
    doubt: usize,
    steps: usize,
}

impl Guesser {
    /// To be called after each step.
    pub fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        self.steps += 1;
        self.doubt = self.doubt.saturating_sub(self.steps.is_multiple_of(STEPS_TO_FORGIVE).into());
        let Some((end, repeat)) = longest_repeat(tokens) else { return Vec::new() };
        let count = (repeat + 1).saturating_sub(LEAST_REPEAT + self.doubt).min(most);
        // A repeat that runs up to the end is a loop, and goes on as one.
        tokens[end..].iter().copied().cycle().take(count).collect()
    }

    /// Notes how many of the tokens that it guessed were right.
    pub fn learn(&mut self, guessed: usize, right: usize) {
        self.doubt = match right {
            0 => (self.doubt + 3).min(MOST_REPEAT / 2),
            _ if 2 * right >= guessed => self.doubt.saturating_sub(right),
            _ => self.doubt + usize::from(self.doubt < MOST_REPEAT / 2),
        };
    }
}

/// Where the longest earlier occurrence of the text's last tokens ends, and its length. The latest wins a tie.
fn longest_repeat(tokens: &[u32]) -> Option<(usize, usize)> {
    let (&last, earlier) = tokens.split_last()?;
    let mut best: Option<(usize, usize)> = None;
    for end in (1..=earlier.len()).rev().filter(|end| earlier[end - 1] == last) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(MOST_REPEAT);
        let len = pairs.take_while(|(a, b)| a == b).count();
        if len == MOST_REPEAT {
            return Some((end, len));
        } else if best.is_none_or(|(_, longest)| len > longest) {
            best = Some((end, len));
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_repeat_guesses_more_and_a_miss_asks_for_a_longer_one() {
        let text = |repeat: u32| (0..30).chain([99]).chain(0..repeat).collect::<Vec<_>>();
        let mut guesser = Guesser::default();
        assert_eq!([3, 4, 6].map(|repeat| guesser.guess(&text(repeat), 15)), [vec![], vec![4], vec![6, 7, 8]]);
        assert_eq!(guesser.guess(&text(20), 2), [20, 21]);
        guesser.learn(3, 0);
        assert!(guesser.guess(&text(6), 15).is_empty());
        guesser.learn(4, 4);
        assert_eq!(guesser.guess(&text(6), 15).len(), 3);
        assert_eq!(guesser.guess(&[1, 2].repeat(5), 5), [1, 2, 1, 2, 1]);
    }
}
