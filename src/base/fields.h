#pragma once

#include <type_traits>

// A type lists its fields once, for every reader and writer, by defining
//
//   void list_fields(Of<Holder>, const auto& visit) { DRYFIT_FIELDS(Holder, name, bytes); visit("share", share_of); }
//
// `visit` gets each name with a pointer to the field, or with a function that works the value out.
namespace dryfit {

template <typename Type>
struct Of {};

struct AnyFieldVisitor {
  void operator()(const char* name, const auto& field) const;
};

template <typename Type>
concept HasFields = requires(AnyFieldVisitor visit) { list_fields(Of<Type>(), visit); };

}  // namespace dryfit

// NOLINTBEGIN(bugprone-macro-parentheses)
/// The whole list, where it holds only fields under their own names.
#define DRYFIT_RECORD(Type, ...) \
  void list_fields(Of<Type>, const auto& visit) { DRYFIT_FIELDS(Type, __VA_ARGS__); }

/// Calls `visit` for up to 40 fields.
#define DRYFIT_FIELDS(Type, ...) DRYFIT_RESCAN(DRYFIT_FIELD(Type, __VA_ARGS__))
#define DRYFIT_FIELD(Type, field, ...) \
  visit(#field, &Type::field) __VA_OPT__(; DRYFIT_FIELD_AGAIN DRYFIT_PARENTHESES(Type, __VA_ARGS__))
#define DRYFIT_FIELD_AGAIN() DRYFIT_FIELD
#define DRYFIT_PARENTHESES ()
#define DRYFIT_RESCAN(...) DRYFIT_RESCAN_9(DRYFIT_RESCAN_9(DRYFIT_RESCAN_9(__VA_ARGS__)))
#define DRYFIT_RESCAN_9(...) DRYFIT_RESCAN_3(DRYFIT_RESCAN_3(DRYFIT_RESCAN_3(__VA_ARGS__)))
#define DRYFIT_RESCAN_3(...) DRYFIT_RESCAN_1(DRYFIT_RESCAN_1(DRYFIT_RESCAN_1(__VA_ARGS__)))
#define DRYFIT_RESCAN_1(...) __VA_ARGS__
// NOLINTEND(bugprone-macro-parentheses)
