//! The parameters and the result of a C function, from debug information.

use gimli::{AttributeValue, DwAt, EndianArcSlice, LittleEndian, Reader, UnitOffset, UnitRef};

type Unit<'a> = UnitRef<'a, EndianArcSlice<LittleEndian>>;

/// Ends a circle in a damaged file.
const MOST_LINKS: usize = 16;

#[derive(Clone, Debug)]
pub struct Prototype {
    pub result: Variable,
    pub parameters: Vec<Variable>,
}

#[derive(Clone, Debug)]
pub struct Variable {
    /// Empty for a result.
    pub name: String,
    /// The first typedef or structure on the way to its base type, or empty.
    pub type_name: String,
    /// How many pointers lead to that base.
    pub pointers: usize,
    pub base: Base,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Void,
    Bool,
    Integer,
    Other,
}

fn link(unit: Unit<'_>, entry: UnitOffset, name: DwAt) -> Option<UnitOffset> {
    if let AttributeValue::UnitRef(target) = unit.entry(entry).ok()?.attr_value(name).ok()?? {
        Some(target)
    } else {
        None
    }
}

fn name(unit: Unit<'_>, entry: UnitOffset) -> Option<String> {
    let name = unit.attr_string(unit.entry(entry).ok()?.attr_value(gimli::DW_AT_name).ok()??).ok()?;
    Some(name.to_string_lossy().ok()?.into_owned())
}

fn variable(unit: Unit<'_>, entry: UnitOffset, own_name: Option<String>) -> Option<Variable> {
    let (mut type_name, mut pointers, mut base) = (None, 0, Base::Void);
    let types = std::iter::successors(Some(entry), |&entry| link(unit, entry, gimli::DW_AT_type));
    for entry in types.skip(1).take(MOST_LINKS) {
        match unit.entry(entry).ok()?.tag() {
            gimli::DW_TAG_pointer_type => pointers += 1,
            gimli::DW_TAG_const_type | gimli::DW_TAG_volatile_type | gimli::DW_TAG_restrict_type => {}
            gimli::DW_TAG_typedef => type_name = type_name.or(name(unit, entry)),
            gimli::DW_TAG_base_type => {
                base = match name(unit, entry)?.as_str() {
                    "_Bool" | "bool" => Base::Bool,
                    "float" | "double" => Base::Other,
                    _ => Base::Integer,
                }
            }
            _ => {
                (type_name, base) = (type_name.or(name(unit, entry)), Base::Other);
                break;
            }
        }
    }
    Some(Variable { name: own_name.unwrap_or_default(), type_name: type_name.unwrap_or_default(), pointers, base })
}

impl Prototype {
    pub(crate) fn of(unit: Unit<'_>, function: UnitOffset) -> Option<Self> {
        // A function that is also inlined somewhere leaves all this to the entry that it refers to.
        let function = link(unit, function, gimli::DW_AT_abstract_origin).unwrap_or(function);
        let mut tree = unit.entries_tree(Some(function)).ok()?;
        let (mut children, mut parameters) = (tree.root().ok()?.children(), Vec::new());
        while let Some(child) = children.next().ok()? {
            let entry = child.entry().offset();
            if child.entry().tag() == gimli::DW_TAG_formal_parameter {
                parameters.push(variable(unit, entry, name(unit, entry))?);
            }
        }
        let declaration = link(unit, function, gimli::DW_AT_specification).unwrap_or(function);
        Some(Self { result: variable(unit, declaration, None)?, parameters })
    }
}
