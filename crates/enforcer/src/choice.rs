//! Deserialization of enum-valued configuration keys.

/// Implements case-insensitive `Deserialize` for each enum, with `_` accepted for `-`. The error
/// for an invalid value lists the variant names.
#[macro_export]
macro_rules! impl_deserialize_for_enums {
    ($($name:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(deserializer)?;
                text.trim().to_lowercase().replace('_', "-").parse().map_err(|_| {
                    let variant_names = <Self as strum::VariantNames>::VARIANTS.join(", ");
                    serde::de::Error::custom(format!("invalid value {text:?}: expected one of {variant_names}"))
                })
            }
        }
    )*};
}
