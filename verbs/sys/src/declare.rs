//! Declares C's types and constants, and records them for the test against the headers.

/// `struct name { .. }` or `union name { .. }`, with these additions:
///
/// - `name in parent.member` is the unnamed type of that member.
/// - `name grows End` or `grows Front` says where newer headers add members.
/// - `field or other: T` is an anonymous union, and `field as "name": T` has another name in C.
macro_rules! layouts {
    ($($kind:ident $name:ident $(in $parent:ident $(.$member:ident)+)? $(grows $growth:ident)? {
        $($field:ident $(as $c_name:literal)? $(or $alias:ident)?: $type:ty,)*
    })*) => {
        $(
            layouts!(@type $kind $name,
                [$(concat!(stringify!($parent), $(".", stringify!($member)),+),)? stringify!($name),],
                $($field: $type,)*
            );

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every member is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }

            impl std::fmt::Debug for $name {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($name)).finish_non_exhaustive()
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const LAYOUTS: &[crate::layout::Layout] = &[$(crate::layout::Layout {
            c_type: [
                $(concat!(
                    "__typeof__((*(struct ", stringify!($parent), " *)0)",
                    $(".", stringify!($member),)+ ")"
                ),)?
                concat!(stringify!($kind), " ", stringify!($name)),
            ][0],
            growth: [$(crate::layout::Growth::$growth,)? crate::layout::Growth::None][0],
            size: size_of::<$name>(),
            fields: &[$(crate::layout::Field {
                names: &[[$($c_name,)? stringify!($field)][0] $(, stringify!($alias))?],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            },)*],
        },)*];
    };
    (@type $kind:ident $name:ident, [$c_name:expr, $($rest:expr,)*], $($field:ident: $type:ty,)*) => {
        #[doc = concat!("C's `", $c_name, "`.")]
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub $kind $name {
            $(#[doc = concat!("The member `", stringify!($field), "`.")] pub $field: $type,)*
        }
    };
}

/// Groups of constants, each under the name of its enumeration or purpose.
macro_rules! constants {
    ($($group:literal { $($name:ident = $value:expr,)* })*) => {
        $($(#[doc = $group] pub const $name: std::ffi::c_uint = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, std::ffi::c_uint)] =
            &[$($((stringify!($name), $name),)*)*];
    };
}

/// A pointer to a C function, which may be null.
macro_rules! function {
    (($($argument:ty),*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}
