"""Options that several commands share."""

from typing import Annotated

import typer

SOURCES = "A video, camera or URL, an image, a point cloud, a folder of either, or a ROS bag."

Rate = Annotated[str, typer.Option(help='"recorded", "max" or frames a second.')]
Topic = Annotated[str | None, typer.Option(help="The topic to read, if a bag has several.")]
Fields = Annotated[str | None, typer.Option(help="A cloud's columns: x,y,z,intensity or 'points=x,y,z;labels=label'.")]
