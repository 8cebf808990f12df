"""From a checkpoint or a live module to a boxforge model file."""

from boxforge.errors import needs_extra

with needs_extra("export", "Exporting"):
    from boxforge.export.model import Exported, export_model

__all__ = ["Exported", "export_model"]
