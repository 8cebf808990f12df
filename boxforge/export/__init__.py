"""From a checkpoint or a live module to a boxforge model file."""

from boxforge.errors import needs_extra

with needs_extra("export", "Exporting"):
    from boxforge.export.family import Cells, Head, Imported, corners
    from boxforge.export.model import Exported, export_model
    from boxforge.export.named import create_network

__all__ = ["Cells", "Exported", "Head", "Imported", "corners", "create_network", "export_model"]
