"""What a step that needs the whole source keeps on disk between passes: counts, and regrouped documents."""
