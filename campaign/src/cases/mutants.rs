//! The small changes that mutation testing makes to C, C++ and Rust text.

use std::ops::Range;

/// Each operator and what it becomes. Longer ones come first, and those that become nothing are only passed over.
const OPERATORS: [(&str, &str); 21] = [
    ("<<=", ">>="),
    (">>=", "<<="),
    ("->", ""),
    ("++", ""),
    ("--", ""),
    ("<<", ">>"),
    (">>", "<<"),
    ("<=", "<"),
    (">=", ">"),
    ("==", "!="),
    ("!=", "=="),
    ("&&", "||"),
    ("||", "&&"),
    ("+=", "-="),
    ("-=", "+="),
    ("|=", "&="),
    ("&=", "|="),
    ("<", "<="),
    (">", ">="),
    ("+", "-"),
    ("-", "+"),
];

#[derive(Clone, Debug)]
pub struct Mutant {
    place: Range<usize>,
    replacement: &'static str,
}

impl Mutant {
    pub fn apply(&self, text: &[u8]) -> Vec<u8> {
        [&text[..self.place.start], self.replacement.as_bytes(), &text[self.place.end..]].concat()
    }

    /// From 1.
    pub fn line(&self, text: &[u8]) -> usize {
        text[..self.place.start].iter().filter(|&&byte| byte == b'\n').count() + 1
    }
}

/// Each operator changed, and each line that is a call or an assignment dropped.
///
/// In a language that `has_generics`, an angle bracket counts as an operator only after a space.
pub fn of(text: &[u8], has_generics: bool) -> Vec<Mutant> {
    let code = code_only(text);
    let (mut mutants, mut at) = (Vec::new(), 0);
    while at < code.len() {
        let found = OPERATORS.iter().find(|(operator, _)| code[at..].starts_with(operator));
        let (length, replacement) = found.map_or((1, ""), |&(operator, replacement)| (operator.len(), replacement));
        let is_bracket = has_generics && code[at..].starts_with(['<', '>']) && !code[..at].ends_with(' ');
        mutants
            .extend((!replacement.is_empty() && !is_bracket).then_some(Mutant { place: at..at + length, replacement }));
        at += length;
    }
    let mut start = 0;
    for line in code.split_inclusive('\n') {
        let (statement, first) = (line.trim(), start + line.len() - line.trim_start().len());
        mutants.extend(
            is_statement(statement).then(|| Mutant { place: first..first + statement.len(), replacement: ";" }),
        );
        start += line.len();
    }
    mutants
}

/// A declaration, a `return` and a condition each have a space after their first word. An assignment's is before `=`.
fn is_statement(line: &str) -> bool {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || "_*.->[]".contains(letter);
    let (word, rest) = line.split_at(line.find(|letter| !is_in_word(letter)).unwrap_or(0));
    let acts = ["(", "=", "++", " = ", " += ", " -= ", " |= ", " &= "].iter().any(|start| rest.starts_with(start));
    let is_whole = line.ends_with(';') && line.matches('(').count() == line.matches(')').count();
    acts && is_whole && !["", "if", "for", "while", "return"].contains(&word)
}

/// The text with spaces in place of its comments, literals and preprocessor lines, so that offsets stay the same.
fn code_only(text: &[u8]) -> String {
    let mut code = String::with_capacity(text.len());
    while let Some(rest) = text.get(code.len()..).filter(|rest| !rest.is_empty()) {
        let skipped = match rest {
            [b'/', b'*', ..] => rest[2..].windows(2).position(|pair| pair == b"*/").map_or(rest.len(), |end| end + 4),
            [b'/', b'/', ..] | [b'#', ..] => length_through(rest, b'\n'),
            // A lifetime, as in `&'a T`.
            [b'\'', letter, next, ..] if letter.is_ascii_alphabetic() && *next != b'\'' => 1,
            [quote @ (b'"' | b'\''), ..] => length_through(rest, *quote),
            [byte, ..] if byte.is_ascii() => {
                code.push(char::from(*byte));
                0
            }
            _ => 1,
        };
        code.extend(rest[..skipped].iter().map(|&byte| if byte == b'\n' { '\n' } else { ' ' }));
    }
    code
}

/// Up to and including `end` or the end of the line, where no backslash stands before it.
fn length_through(text: &[u8], end: u8) -> usize {
    let mut at = 1;
    while at < text.len() && text[at] != end && text[at] != b'\n' {
        at += if text[at..].starts_with(b"\\\r\n") { 3 } else { 1 + usize::from(text[at] == b'\\') };
    }
    (at + 1).min(text.len())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_code_is_changed() {
        let text =
            "#define A(x) \\\r\n  x + 1\r\n/* é < b */ int n = p->n << '+';\r\n  f(\"\\\"<\"); // a - b\r\n  return n;";
        let changed = |mutant: &super::Mutant| {
            let mutated = String::from_utf8(mutant.apply(text.as_bytes())).unwrap();
            mutated.lines().nth(mutant.line(text.as_bytes()) - 1).unwrap().to_owned()
        };
        let lines: Vec<_> = super::of(text.as_bytes(), false).iter().map(changed).collect();
        assert_eq!(lines, ["/* é < b */ int n = p->n >> '+';", "  ; // a - b"]);
    }

    #[test]
    fn generics_and_lifetimes_are_no_operators() {
        let text = b"fn f<'a>(v: &'a Vec<Box<u8>>) -> bool { v.len() < 2 }";
        let mutated: Vec<_> = super::of(text, true).iter().map(|mutant| mutant.apply(text)).collect();
        assert_eq!(mutated, [b"fn f<'a>(v: &'a Vec<Box<u8>>) -> bool { v.len() <= 2 }"]);
    }
}
