//! Guesses what a function does from its name and its prototype.

use lma_sys::{Base, Prototype, Variable};

use crate::Does;

/// A `[[function]]` for the author to check.
#[derive(Debug)]
pub struct Guess {
    pub name: String,
    pub does: Does,
    pub args: Vec<&'static str>,
    zeroes: bool,
    /// The names of its parameters.
    parameters: String,
}

impl std::fmt::Display for Guess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, does, args, zeroes, parameters } = self;
        let args: Vec<_> = args.iter().map(|&arg| if arg == FLAGS { arg.into() } else { format!("{arg:?}") }).collect();
        let (name, args) = (toml::Value::from(name.as_str()), args.join(", "));
        writeln!(f, "[[function]]  # ({parameters})\nname = {name}\ndoes = \"{does}\"\nargs = [{args}]")?;
        if *zeroes { writeln!(f, "zeroes = true") } else { Ok(()) }
    }
}

/// What is passed for a parameter that holds flags.
const FLAGS: &str = "0";

/// In lower case, from `snake_case` or `camelCase`.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (letter, previous) in name.chars().zip(" ".chars().chain(name.chars())) {
        spaced.extend((letter.is_uppercase() && previous.is_lowercase()).then_some('_'));
        spaced.push(letter.to_ascii_lowercase());
    }
    spaced.split('_').map(Into::into).collect()
}

/// A pointer to bytes, and not to one of the library's own types.
fn is_bytes(variable: &Variable) -> bool {
    let is_named = !variable.type_name.is_empty() && !variable.type_name.contains("int8");
    variable.pointers == 1 && variable.base != Base::Other && !is_named
}

fn is_integer(variable: &Variable) -> bool {
    variable.pointers == 0 && variable.base == Base::Integer
}

pub fn guess(name: &str, Prototype { result, parameters }: &Prototype) -> Option<Guess> {
    let words = words(name);
    // The library's own name may be any of these words, as in `malloc_stats` or `free_list_alloc`.
    let telling = &words[usize::from(words.len() > 1)..];
    let has = |any: &[&str]| telling.iter().any(|word| any.contains(&word.as_str()));
    let ends = |any: &[&str]| telling.iter().any(|word| any.iter().any(|end| word.ends_with(end)));
    let has_out = is_integer(result) && parameters.iter().any(|it| it.pointers == 2);
    let gives_block = is_bytes(result) || has_out;
    let has_region = parameters.iter().any(is_integer) && parameters.iter().any(is_bytes);
    let does = match () {
        () if gives_block && ends(&["realloc", "reallocate"]) => Does::Realloc,
        () if gives_block && ends(&["alloc", "allocate", "memalign"]) => Does::Alloc,
        () if result.pointers == 0 && (ends(&["free"]) || has(&["dealloc", "deallocate"])) => Does::Free,
        () if is_integer(result) && has(&["size"]) && has(&["usable", "block"]) => Does::UsableSize,
        () if has_region && has(&["add", "extend"]) => Does::Extend,
        () if has_region && has(&["init", "create", "new"]) => Does::Init,
        () if parameters.is_empty() && result.pointers == 1 && has(&["create", "new"]) => Does::HeapNew,
        () if parameters.is_empty() && telling == ["init"] => Does::Init,
        () => return None,
    };

    let takes_block = matches!(does, Does::Realloc | Does::Free | Does::UsableSize);
    let takes_region = has_region && matches!(does, Does::Init | Does::Extend);
    let main = parameters.iter().rposition(is_bytes).filter(|_| takes_block || takes_region);
    let integers = parameters.iter().filter(|it| is_integer(it)).count();
    let arg = |(index, parameter): (usize, &Variable)| {
        let name = parameter.name.to_lowercase();
        let says = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let is_count = integers > 1 && (name == "n" || says(&["count", "nmemb", "num", "nelem", "n_elem", "nitem"]));
        Some(match parameter.pointers {
            1 if Some(index) == main => {
                if takes_block {
                    "block"
                } else {
                    "region"
                }
            }
            1 if does != Does::Init => "heap",
            2 if has_out => "out",
            _ if !is_integer(parameter) => return None,
            _ if says(&["flag"]) => FLAGS,
            _ if takes_region => "region_size",
            _ if does == Does::UsableSize => return None,
            _ if says(&["align", "boundary"]) => {
                if does == Does::Free {
                    "old_align"
                } else {
                    "align"
                }
            }
            _ if does == Does::Free || does == Does::Realloc && says(&["old", "osize"]) => "old_size",
            _ if is_count => "count",
            _ => "size",
        })
    };
    let args: Vec<_> = parameters.iter().enumerate().map(arg).collect::<Option<_>>()?;
    let is_whole =
        (!takes_block || main.is_some()) && args.contains(&"size") == matches!(does, Does::Alloc | Does::Realloc);
    let is_repeated = |(index, arg): (usize, &&str)| *arg != FLAGS && args[..index].contains(arg);
    (is_whole && args.len() <= crate::MOST_ARGS && !args.iter().enumerate().any(is_repeated)).then(|| Guess {
        name: name.into(),
        does,
        zeroes: does == Does::Alloc
            && (ends(&["calloc", "zalloc"]) && args.contains(&"count") || has(&["calloc", "zalloc", "zeroed"])),
        parameters: Vec::from_iter(parameters.iter().map(|it| it.name.replace(char::is_control, ""))).join(", "),
        args,
    })
}
