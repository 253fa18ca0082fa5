"""Turns a release's C++ headers into assertions that later headers must satisfy. released_test.cpp includes them.

    python tests/released/surface_cpp.py clang++ -std=c++20 -I... > tests/released/VERSION/surface.inc

The compiler's arguments must find the release's <dryfit/dryfit.h>, and torch.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator

RECORDS = ("CXXRecordDecl",)
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl")


def namespaces(compiler):
    words = [
        *compiler,
        "-fsyntax-only",
        "-Xclang",
        "-ast-dump=json",
        "-Xclang",
        "-ast-dump-filter=dryfit",
        "-xc++",
        "-",
    ]
    text = subprocess.check_output(words, input="#include <dryfit/dryfit.h>", text=True)
    nodes = json.loads("[" + text.replace("\n}\n{", "\n},\n{") + "]")
    return [node for node in nodes if node["kind"] == "NamespaceDecl" and node["name"] == "dryfit"]


def public_members(node) -> Iterator[dict]:
    is_public = node.get("tagUsed") != "class"
    for member in node.get("inner", []):
        if member["kind"] == "AccessSpecDecl":
            is_public = member["access"] == "public"
        elif is_public and "name" in member and not member.get("isImplicit") and not member.get("explicitlyDeleted"):
            yield member


def assertions(node, scope="", nested=None) -> Iterator[str]:
    members = list(public_members(node))
    inner_types = [each["name"] for each in members if each["kind"] in (*RECORDS, "EnumDecl", "TypeAliasDecl")]
    nested = {**(nested or {}), **{name: scope + name for name in inner_types}}

    def spelled(text):
        return re.sub(r"(?<![:\w])\w+", lambda word: nested.get(word[0], word[0]), text)

    def values(declarations):
        return [f"any<{spelled(each['type']['qualType'])}>()" for each in declarations]

    owner, is_record = scope.removesuffix("::"), node["kind"] in RECORDS
    fields = [each for each in members if each["kind"] == "FieldDecl"]
    is_aggregate = is_record and node["definitionData"].get("isAggregate") and not node.get("bases")
    if is_aggregate and fields:  # One line holds the fields' names, types and order.
        given = ", ".join(f".{field['name']} = {value}" for field, value in zip(fields, values(fields), strict=True))
        yield f"GIVES({owner}{{{given}}}) AS({owner});"
    for member in members:
        kind, name = member["kind"], member["name"]
        if (kind in RECORDS and member.get("completeDefinition")) or kind == "NamespaceDecl":
            yield from assertions(member, f"{scope}{name}::", nested)
        elif kind == "EnumDecl":
            yield from (f"NAMES({scope}{name}::{each['name']});" for each in public_members(member))
        elif kind == "VarDecl" or (kind == "FieldDecl" and not is_aggregate):
            yield f"NAMES({scope}{name});"
        elif kind == "TypeAliasDecl":
            yield f"NAMES(any<{scope}{name}>());"
        elif kind in ("FunctionTemplateDecl", "ClassTemplateDecl") and not is_record:
            yield f"using dryfit::{scope}{name};"
        elif kind in FUNCTIONS and not name.startswith("operator"):
            if kind == "CXXConstructorDecl" and node["definitionData"].get("isAbstract"):
                continue
            parameters = [each for each in member.get("inner", []) if each["kind"] == "ParmVarDecl"]
            signature = member["type"]["qualType"]
            result = spelled(re.match(r"((?:<.*>|[^(])*?) ?\(", signature)[1])
            callee = scope + name
            if kind == "CXXConstructorDecl":
                callee = result = owner
            elif kind == "CXXMethodDecl":
                callee = f"any<{'const ' * bool(re.search(r'[)] const( noexcept)?$', signature))}{owner} &>().{name}"
            for count in sorted({sum("init" not in each for each in parameters), len(parameters)}):
                yield f"GIVES({callee}({', '.join(values(parameters[:count]))})) AS({result});"


if __name__ == "__main__":
    print("// Written by surface_cpp.py from the release's headers. Do not edit.")
    print(*dict.fromkeys(line for node in namespaces(sys.argv[1:]) for line in assertions(node)), sep="\n")
