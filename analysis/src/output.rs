//! Sums up what a program prints, so that its runs can be compared.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, Read};

/// A longer line is taken in pieces.
const LINE_BYTES: u64 = 1 << 16;
/// A number within two words after one that ends like this is a figure of memory, as in `VmRSS: 12` or `heap in use 12`.
const SUBJECTS: [&str; 9] = ["rss", "mem", "memory", "resident", "heap", "footprint", "arena", "blks", "usable"];
const WORDS_AFTER_SUBJECT: u8 = 2;
const UNITS: [&str; 6] = ["kb", "kib", "mb", "mib", "gb", "gib"];

/// A hash of the text, without the figures that it gives for memory: another allocator changes those rightly.
pub fn hash(mut output: impl BufRead) -> io::Result<u64> {
    let (mut hash, mut line) = (DefaultHasher::new(), Vec::new());
    while output.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        hash_line(&line, &mut hash);
        line.clear();
    }
    Ok(hash.finish())
}

fn hash_line(line: &[u8], hash: &mut impl Hasher) {
    let is_digit = |byte: &u8| byte.is_ascii_digit() || b".,".contains(byte);
    let class = |byte: &u8| (is_digit(byte), byte.is_ascii_alphabetic(), *byte == b' ');
    let is_unit = |word: &[u8]| UNITS.iter().any(|unit| word.eq_ignore_ascii_case(unit.as_bytes()));
    let is_subject = |word: &[u8]| {
        SUBJECTS.iter().any(|it| word[word.len().saturating_sub(it.len())..].eq_ignore_ascii_case(it.as_bytes()))
    };
    // Spaces are left out too, since they pad a figure to its column.
    let mut tokens = line.chunk_by(|one, next| class(one) == class(next)).filter(|token| token[0] != b' ').peekable();
    let mut words_since_subject = u8::MAX;
    while let Some(token) = tokens.next() {
        if token[0].is_ascii_alphabetic() {
            words_since_subject = if is_subject(token) { 0 } else { words_since_subject.saturating_add(1) };
        } else if token.iter().any(u8::is_ascii_digit) {
            let has_subject = std::mem::replace(&mut words_since_subject, u8::MAX) <= WORDS_AFTER_SUBJECT;
            if tokens.next_if(|next| is_unit(next)).is_some() || has_subject {
                continue;
            }
        }
        hash.write(token);
        hash.write_u8(b' ');
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_figures_of_memory_are_left_out() {
        let is_alike = |one: &str, other: &str| super::hash(one.as_bytes()).ok() == super::hash(other.as_bytes()).ok();
        assert!(is_alike("VmRSS:\t  980 kB\n", "VmRSS:\t 1204 kB\n"));
        assert!(is_alike("sum 7, grew by 980 KiB", "sum 7, grew by 1.2MiB"));
        assert!(is_alike("heap in use=100 sum=7", "heap in use=3 sum=7"));
        assert!(!is_alike("heap in use=100 sum=7", "heap in use=100 sum=8"));
        assert!(
            !is_alike("memory\n7", "memory\n8") && !is_alike("members 7", "members 8") && !is_alike("1 23", "12 3")
        );
    }
}
