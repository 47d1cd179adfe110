// OHIF 3.13 over a DICOMweb service at /dicom-web on the same origin. Earlier releases draw a mask on the wrong still.
window.config = {
  routerBasename: '/',
  extensions: [],
  modes: [],
  showStudyList: true,
  investigationalUseDialog: { option: 'never' },
  customizationService: [
    {
      'ohif.tours': { $set: [] },
      // A scope's image has no scale, yet OHIF would give each mask a volume in cubic millimetres.
      'panelSegmentation.readableText': { $set: { count: 'Pixel count' } },
      'panelSegmentation.customSegmentStatisticsHeader': { $set: () => null },
    },
  ],
  defaultDataSourceName: 'pacs',
  dataSources: [
    {
      namespace: '@ohif/extension-default.dataSourcesModule.dicomweb',
      sourceName: 'pacs',
      configuration: {
        name: 'pacs',
        qidoRoot: '/dicom-web',
        wadoRoot: '/dicom-web',
        imageRendering: 'wadors',
        thumbnailRendering: 'wadors',
        bulkDataURI: { enabled: true },
      },
    },
  ],
};
