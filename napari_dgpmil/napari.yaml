name: napari-dgpmil
display_name: napari-dgpmil
categories: [Image Processing, IO]
contributions:
  commands:
    - id: napari-dgpmil.get_reader
      title: Open a head CT
      python_name: napari_dgpmil.ui.reader:get_reader
    - id: napari-dgpmil.widget
      title: ICH detection
      python_name: napari_dgpmil.ui.widget:DetectionWidget
    - id: napari-dgpmil.phantom
      title: Open the synthetic head
      python_name: napari_dgpmil.ui.reader:load_phantom_sample
    - id: napari-dgpmil.rsna_bleed
      title: Download a head with a bleed
      python_name: napari_dgpmil.ui.reader:load_rsna_bleed_sample
    - id: napari-dgpmil.ge_tilted
      title: Download a tilted head
      python_name: napari_dgpmil.ui.reader:load_ge_tilted_sample
  readers:
    - command: napari-dgpmil.get_reader
      # A file without an extension opens with its directory, or from the widget's menu.
      filename_patterns: [
        "*.dcm", "*.dcm.gz", "*.dicom", "*.ima", "*.nii", "*.nii.gz", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
        "*.zip", "*.tar", "*.tar.gz", "*.tgz",
      ]
      accepts_directories: true
  widgets:
    - command: napari-dgpmil.widget
      display_name: ICH detection
  sample_data:
    - command: napari-dgpmil.phantom
      key: phantom
      display_name: Synthetic head with a bleed
    - command: napari-dgpmil.rsna_bleed
      key: rsna-bleed
      display_name: RSNA head with a bleed (download, non-commercial use)
    - command: napari-dgpmil.ge_tilted
      key: ge-tilted
      display_name: GE head with gantry tilt (download)
