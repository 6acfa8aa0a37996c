"""Leaves out of the reference each name whose docstring starts with "Internal:"."""

import griffe


class HideInternal(griffe.Extension):
    def on_members(self, *, obj, **context):
        for name, member in list(obj.members.items()):
            docstring = None if member.is_alias else member.docstring
            if docstring and docstring.value.startswith("Internal:"):
                del obj.members[name]
